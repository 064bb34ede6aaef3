// The decisions, their undoing, and their file.
// A decision is `{decision, label}`, or null for none. A label is a list of texts: a class, tags or numbers.

const FILE_FORMAT = "fastai_dynsample.decisions";
const FILE_VERSION = 1;

function same(first, second) {
  return JSON.stringify(first ?? null) === JSON.stringify(second ?? null);
}

function decisionOf(decision, label) {
  if (decision === "undecided") return null;
  return decision === "accept" ? { decision, label } : { decision };
}

function isLabel(label, data) {
  if (!Array.isArray(label) || !label.every((part) => typeof part === "string" && part.trim())) return false;
  if (data.task === "numbers") return label.length === data.names.length && label.every(isNumber);
  return data.task === "tags" || (data.task === "classes" && label.length === 1);
}

function isNumber(text) {
  return /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i.test(text) && Number.isFinite(Number(text));
}

// The edits that the browser holds. Each has its own item, so two tabs do not overwrite each other's.
class Edits {
  constructor(prefix) {
    this.prefix = `fastai_dynsample/${prefix}/`;
    this.byId = new Map();
    this.areStored = true;
    this.reload();
  }

  store(action) {
    try {
      action(localStorage);
    } catch {
      this.areStored = false; // The storage is full or forbidden
    }
  }

  reload() {
    this.store((storage) => {
      for (const name of Object.keys(storage).filter((name) => name.startsWith(this.prefix))) {
        this.byId.set(name.slice(this.prefix.length), JSON.parse(storage.getItem(name)));
      }
    });
  }

  // An edit remembers the decisions that it came after. If the audit later has yet another, that one is newer.
  set(id, value, known) {
    const last = this.byId.get(id);
    const seen = [...(last?.earlier ?? []), last?.value, known].filter(Boolean);
    const earlier = seen.filter((each, at) => at === seen.findIndex((other) => same(each, other)));
    this.byId.set(id, { value, earlier });
    this.store((storage) => storage.setItem(this.prefix + id, JSON.stringify({ value, earlier })));
  }

  forget(id) {
    this.byId.delete(id);
    this.store((storage) => storage.removeItem(this.prefix + id));
  }

  forgetOutdated(known) {
    for (const [id, { earlier }] of this.byId) {
      if (known[id] && !earlier.some((value) => same(value, known[id]))) this.forget(id);
    }
  }
}

class Decisions {
  // `known` has the audit's own decisions, by id, and the `edits` lie over them.
  constructor(data, known, edits) {
    Object.assign(this, { data, known, edits, history: [], listeners: [] });
    edits.forgetOutdated(known);
  }

  of(row) {
    const edit = this.edits.byId.get(row.id);
    return edit ? edit.value : (this.known[row.id] ?? null);
  }

  tell() {
    for (const listener of this.listeners) listener();
  }

  write(changes) {
    for (const [row, value] of changes) this.edits.set(row.id, value, this.known[row.id]);
    this.tell();
  }

  // `changes` are pairs of a row and its decision. They are undone together.
  change(changes) {
    const real = changes.filter(([row, value]) => !same(this.of(row), value));
    if (real.length) this.history.push(real.map(([row]) => [row, this.of(row)]));
    this.write(real);
  }

  undo() {
    const changes = this.history.pop() ?? [];
    this.write(changes);
    return changes.map(([row]) => row);
  }

  asFile() {
    const rows = this.data.rows.filter((row) => this.known[row.id] || this.edits.byId.has(row.id));
    const decisions = rows.map((row) => {
      const { decision = "undecided", label } = this.of(row) ?? {};
      return { id: row.id, key: row.key, label: row.label, decision, new_label: label };
    });
    return JSON.stringify({ format: FILE_FORMAT, version: FILE_VERSION, decisions }, null, 1);
  }

  // Takes all of a file's decisions, or throws an error and takes none. Gives their number.
  load(text) {
    const file = JSON.parse(text);
    if (file?.format !== FILE_FORMAT) throw new Error("it is not a file that this page downloads");
    if (file.version > FILE_VERSION) throw new Error("a later version of this page wrote it");
    const rows = new Map(this.data.rows.map((row) => [row.id, row]));
    const changes = file.decisions.map(({ id, key, label, decision, new_label }) => {
      const row = rows.get(id);
      if (!row) throw new Error(`this page has no row “${key}”. In Python, audit.read_decisions reads any row`);
      if (!same(row.label, label)) throw new Error(`“${key}” had another label when that file was made`);
      const isKnown = ["keep", "drop", "undecided"].includes(decision);
      if (!isKnown && !(decision === "accept" && isLabel(new_label, this.data))) {
        throw new Error(`the decision for “${key}” is not valid`);
      }
      return [row, decisionOf(decision, new_label)];
    });
    this.change(changes);
    return changes.length;
  }
}

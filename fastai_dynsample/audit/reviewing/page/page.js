// The page: what is open, current and selected, and what each click and key does.

const ACTION_KEYS = { k: "keep", d: "drop", a: "accept", l: "relabel", backspace: "undecided", delete: "undecided" };
const MOVES = { arrowleft: [-1, false], arrowright: [1, false], arrowup: [-1, true], arrowdown: [1, true] };

function withRows(data) {
  for (const view of data.views) {
    view.groups = view.groups.map((group) => group.map((at) => data.rows[at]));
    view.rows = rowsOf(view);
  }
  return { ...data, canRelabel: ["classes", "tags", "numbers"].includes(data.task) };
}

class Page {
  // `status` is a function that says where the decisions are kept.
  constructor(decisions, status) {
    Object.assign(this, { decisions, status, data: decisions.data, selected: new Set() });
    this.findings = [...new Set(this.data.views.filter((view) => view.areFindings).flatMap((view) => view.rows))];
    this.filters = { search: "" };
    this.main = h("main", { tabIndex: -1 });
    this.frame = new Frame(this);
    const onkeydown = (event) => this.press(event);
    this.root = h("div.review", { tabIndex: -1, onkeydown }, this.frame.top, this.main, this.frame.bottom);
    this.root.classList.add(this.data.rows.some((row) => row.image) ? "of-pictures" : "of-words");
    decisions.listeners.push(() => this.refresh());
    this.draw(null);
  }

  draw(view) {
    this.list?.watcher.disconnect();
    this.selected.clear();
    Object.assign(this, { view, current: null, anchor: null, list: view && new List(view, this) });
    if (view) fill(this.main, this.list.element);
    this.main.scrollTop = 0;
    this.frame.say("");
    this.refresh();
  }

  open(view) {
    this.draw(view);
    (this.list?.cards[0]?.element ?? this.main).focus({ preventScroll: true });
  }

  filter(name, value) {
    this.filters[name] = value;
    if (name === "search") this.draw(this.view);
    else this.open(this.view); // A list that kept the focus would take the next key for itself
  }

  refresh() {
    const focused = this.root.getRootNode().activeElement;
    const hadFocus = this.root.contains(focused);
    this.frame.refresh();
    if (this.list) for (const card of this.list.cards) card.refresh();
    else fill(this.main, summary(this));
    // Without the focus, the next keys would go to the notebook
    if (hadFocus && (focused.disabled || !focused.checkVisibility())) (this.current?.element ?? this.main).focus({ preventScroll: true });
  }

  switchTheme() {
    const { colorScheme } = getComputedStyle(this.root);
    const isDark = colorScheme === "dark" || (colorScheme !== "light" && matchMedia("(prefers-color-scheme: dark)").matches);
    this.root.style.colorScheme = isDark ? "light" : "dark";
  }

  // The current card, and the selection

  setCurrent(card) {
    this.current?.element.classList.remove("current");
    this.current = card;
    card.element.classList.add("current");
  }

  goTo(card) {
    if (!card) return;
    const wasEnlarged = this.enlarged?.open;
    this.enlarged?.close(); // That gives the focus back to the old card
    this.setCurrent(card);
    card.element.focus({ preventScroll: true });
    card.element.scrollIntoView({ block: "nearest" });
    if (wasEnlarged) this.enlarge(card.row);
  }

  toggle(card, isRange) {
    const { cards } = this.list;
    const ends = [cards.indexOf(isRange && this.anchor ? this.anchor : card), cards.indexOf(card)];
    const how = this.selected.has(card.row) ? "delete" : "add";
    for (const { row } of cards.slice(Math.min(...ends), Math.max(...ends) + 1)) this.selected[how](row);
    this.anchor = card;
    this.refresh();
  }

  selectAll() {
    this.selected = new Set(this.list.rows);
    this.refresh();
  }

  selectNone() {
    this.selected.clear();
    this.refresh();
    this.current?.element.focus({ preventScroll: true });
  }

  enlarge(row) {
    this.enlarged?.close();
    const canAct = row === this.current?.row && !this.selected.size;
    const buttons = canAct && h("div.actions", {}, actions(() => [row], this, hasSuggestion(row, this.data)));
    this.enlarged = openDialog(this.root, row.key, preview(row, this.data), facts(row, this.data), neighbours(row, this), buttons);
    this.enlarged.classList.add("enlarged", canAct ? "takes-keys" : "only-shows");
    this.enlarged.tabIndex = -1;
    this.enlarged.focus();
  }

  // Deciding

  // Records the `changes`, and goes on to the card after those of the `rows`.
  record(changes, rows) {
    const all = new Set(rows);
    const last = this.list.cards.findLast((card) => all.has(card.row));
    if (rows.length === this.selected.size && rows.every((row) => this.selected.has(row))) this.selected.clear();
    this.decisions.change(changes);
    const next = last && this.list.beside(last, 1);
    if (!next) this.enlarged?.close();
    this.goTo(next ?? last ?? this.current);
  }

  names() {
    if (this.data.task === "numbers") return this.data.names;
    const added = this.data.rows.flatMap((row) => this.decisions.of(row)?.label ?? []);
    return [...new Set([...this.data.names, ...added])];
  }

  act(action, rows) {
    this.frame.say("");
    if (action === "relabel") {
      const start = rows.length === 1 ? (this.decisions.of(rows[0])?.label ?? rows[0].label) : null;
      const chosen = (label) => this.record(rows.map((row) => [row, decisionOf("accept", label)]), rows);
      if (this.data.canRelabel) chooseLabel(this.root, this.data.task, this.names(), rows, start, chosen);
      return;
    }
    const able = rows.filter((row) => action !== "accept" || hasSuggestion(row, this.data));
    if (able.length < rows.length) this.frame.say(`No suggestion to accept for ${counted(rows.length - able.length, "row")}.`);
    if (able.length) this.record(able.map((row) => [row, decisionOf(action, row.suggested)]), rows);
  }

  // Drops the others of the `group`. A row that has a new label keeps it.
  keepOf(group, kept) {
    const keep = (row) => (this.decisions.of(row)?.label ? this.decisions.of(row) : decisionOf("keep"));
    this.record(group.map((row) => [row, kept.includes(row) ? keep(row) : decisionOf("drop")]), group);
  }

  undo() {
    const rows = new Set(this.decisions.undo());
    this.frame.say(rows.size ? `Undid the change to ${counted(rows.size, "row")}.` : "There is nothing to undo.");
    this.goTo(this.list?.cards.find((card) => rows.has(card.row)));
  }

  // Keys

  commandOf(event) {
    const key = event.key.toLowerCase();
    const { list, current, selected, enlarged } = this;
    if (event.ctrlKey || event.metaKey) return { z: !event.shiftKey && (() => this.undo()), a: list && (() => this.selectAll()) }[key];
    if (key === "u") return () => this.undo();
    if (key === "?") return () => showKeys(this.root);
    if (/^\d$/.test(key) && !enlarged?.open) return () => this.frame.tabs[key - 1]?.tab.click();
    if (!list) return null;
    if (key === "/") return () => this.frame.search.focus();
    if (key === "escape") return !enlarged?.open && (() => this.selectNone());
    if (key in MOVES) return () => this.goTo(current ? list.beside(current, ...MOVES[key]) : list.cards[0]);
    const rows = selected.size ? [...selected] : current && [current.row];
    if (key in ACTION_KEYS) return rows && (() => event.repeat || this.act(ACTION_KEYS[key], rows));
    if (!current) return null;
    if (key === "o") return current.group.length > 1 && (() => event.repeat || this.keepOf(current.group, [current.row]));
    if (key === "x") return () => this.toggle(current, event.shiftKey);
    if (key === "enter" && event.target === enlarged) return () => enlarged.close();
    return key === "enter" && event.target === current.element && (() => this.enlarge(current.row));
  }

  press(event) {
    event.stopPropagation(); // A notebook has its own use for these keys
    const { target } = event;
    if (target === this.frame.search && event.key === "Enter") return this.goTo(this.list.cards[0]);
    if (event.altKey || target.matches("input:not([type=checkbox]), select") || target.closest("dialog:not(.takes-keys)")) return;
    const command = this.commandOf(event);
    if (!command) return;
    event.preventDefault();
    command();
  }
}

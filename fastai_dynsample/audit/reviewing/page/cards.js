// What one row looks like. `page` is the Page that it stands on.

const DECIDED = { keep: "Kept", drop: "Dropped", accept: "Now" };

function labelText(label, task) {
  if (!label) return "no label";
  const short = (text) => String(Number(Number(text).toPrecision(6)));
  return (task === "numbers" ? label.map(short) : label).join("; ") || "no tags";
}

function hasSuggestion(row, data) {
  return data.canRelabel && Boolean(row.suggested) && !same(row.suggested, row.label);
}

function picture(row) {
  return h("img", { src: `data:image/${row.image}`, alt: row.key, className: row.isTiny ? "tiny" : "" });
}

// A text is a list of pieces, of which every second one is doubted.
function preview(row, data) {
  const field = (cell, at) => h(cell.length > 40 ? "div.long" : "div", {}, h("dt", { title: data.columns[at] }, data.columns[at]), h("dd", {}, cell));
  if (row.image) return h("div.picture", {}, picture(row));
  if (row.text?.length === 2) return h("div.exchange", {}, h("p.text", {}, row.text[0].trim()), h("p.text.answer", {}, row.text[1]));
  if (row.text) return h("p.text", {}, row.text.map((piece, at) => (at % 2 ? h("mark", {}, piece) : piece)));
  if (row.cells) return h("dl.cells", {}, row.cells.map(field));
  return h("p.absent", {}, row.problem ? "Nothing to show" : "No preview");
}

function neighbours(row, page) {
  const { rows, task } = page.data;
  const one = (other) => {
    const label = other.label ? labelText(other.label, task) : other.split;
    const content = other.image ? picture(other) : h("span", {}, other.text?.join("") ?? other.cells?.join(" · ") ?? other.key);
    return h("button", { type: "button", title: `${other.key}: ${label}`, onclick: () => page.enlarge(other) }, h("b", {}, label), content);
  };
  return row.near?.length > 0 && h("div.near", {}, h("h4", {}, "Nearest rows"), h("div", {}, row.near.map((at) => one(rows[at]))));
}

function facts(row, data) {
  const isDoubted = row.suggested && !same(row.suggested, row.label);
  const hasAnswers = data.task === "answers";
  const chance = row.chance != null && (isDoubted || (hasAnswers && row.chance >= 0.15)) && `${Math.min(99, Math.round(100 * row.chance))}% wrong`;
  const flags = row.flags.filter((flag) => flag !== "wrong label");
  return [
    data.task &&
      !hasAnswers &&
      h(
        "p.labels",
        {},
        h("b", {}, labelText(row.label, data.task)),
        isDoubted && [h("span.arrow", {}, "→"), h("b.suggested", { title: "The suggestion" }, labelText(row.suggested, data.task))],
      ),
    row.problem && h("p.problem", {}, row.problem),
    h(
      "p.about",
      {},
      h("span.chip", {}, row.split),
      flags.map((flag) => h("span.chip.flag", {}, flag)),
      chance && h("span.chance", { title: "The chance that the label is wrong" }, chance),
    ),
    h("p.key", {}, h("bdi", {}, row.key), row.file && [" · ", h("bdi", {}, row.file)]),
  ];
}

// `rows` is a function, since a selection changes.
function actions(rows, page, canAccept) {
  const action = (name, text, key) => button(`.${name}`, text, () => page.act(name, rows()), key);
  return [
    action("keep", "Keep", "K"),
    action("drop", "Drop", "D"),
    canAccept && action("accept", "Accept", "A"),
    page.data.canRelabel && action("relabel", "Label…", "L"),
  ];
}

class Card {
  constructor(row, group, page) {
    Object.assign(this, { row, group, page });
    const onclick = (event) => page.toggle(this, event.shiftKey);
    this.box = h("input", { type: "checkbox", tabIndex: -1, "aria-label": `Select ${row.key}`, onclick });
    this.badge = button(".badge", "", () => page.act("undecided", [row]), "Backspace takes it back");
    const shown = preview(row, page.data);
    if (row.image) shown.onclick = () => page.enlarge(row);
    this.element = h(
      "article.card",
      { tabIndex: 0, "data-key": row.key },
      h("div.top", {}, this.box, this.badge),
      shown,
      facts(row, page.data),
      group.length === 1 && neighbours(row, page),
      h(
        "div.actions",
        {},
        actions(() => [row], page, hasSuggestion(row, page.data)),
        group.length > 1 && button(".only", "Keep only this one", () => page.keepOf(group, [row]), "O"),
      ),
    );
    this.element.addEventListener("focusin", () => page.setCurrent(this));
    this.refresh();
  }

  refresh() {
    const { decision = "", label } = this.page.decisions.of(this.row) ?? {};
    const text = decision && `${DECIDED[decision]}${label ? ` ${labelText(label, this.page.data.task)}` : ""} ✕`;
    if (this.element.dataset.decision !== decision) this.element.dataset.decision = decision;
    if (this.badge.textContent !== text) this.badge.textContent = text;
    this.box.checked = this.page.selected.has(this.row);
    this.element.classList.toggle("selected", this.box.checked);
  }
}

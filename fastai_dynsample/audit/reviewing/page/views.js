// The summary, and the list of one kind of finding.

const AT_A_TIME = 48; // Cards are made as they scroll into sight
const SHOWN_OF_A_GROUP = 24;

function rowsOf(view) {
  return [...new Set(view.groups.flat())];
}

function summary(page) {
  const { data, decisions } = page;
  const tile = (view) => {
    const done = view.rows.filter((row) => decisions.of(row)).length;
    return h(
      "button.tile",
      { type: "button", onclick: () => page.open(view) },
      h("strong", {}, (view.rows.length + view.leftOut).toLocaleString("en")),
      h("b", {}, view.title),
      h("span", {}, view.meaning),
      h("progress", { max: view.rows.length, value: done }),
      h("span", {}, `${done.toLocaleString("en")} decided`, view.leftOut > 0 && `, ${view.leftOut.toLocaleString("en")} left out`),
    );
  };
  return h(
    "div.summary",
    {},
    data.views.length ? h("div.tiles", {}, data.views.map(tile)) : h("p.empty", {}, "The audit found nothing to review."),
    data.notes.map((note) => h("p.note", {}, note)),
    h("div.tables", {}, data.counts.map(tableOf)),
  );
}

function searched(row) {
  const parts = [row.key, row.file, row.label, row.suggested, row.text?.join(""), row.cells, row.problem];
  return (row.searched ??= parts.flat().join("\n").toLowerCase());
}

function passes(row, filters, decisions) {
  return (
    (!filters.split || row.split === filters.split) &&
    (!filters.class || Boolean(row.label?.includes(filters.class))) &&
    (!filters.decision || (decisions.of(row)?.decision ?? "undecided") === filters.decision) &&
    searched(row).includes(filters.search.trim().toLowerCase())
  );
}

// A group is listed whole if any of its rows passes the filters. A row that is decided stays until they change.
class List {
  constructor(view, page) {
    const isWanted = (row) => passes(row, page.filters, page.decisions);
    Object.assign(this, { page, cards: [], drawn: 0, groups: view.groups.filter((group) => group.some(isWanted)) });
    this.rows = rowsOf(this).filter(isWanted);
    this.grid = h(view.groups.some((group) => group.length > 1) ? "div.groups" : "div.grid");
    const end = h("div.end");
    const leftOut = `The page leaves out ${counted(view.leftOut, "more row")}. Raise “previews” in audit_data to see more.`;
    this.element = h(
      "div",
      {},
      h("p.hint", {}, view.hint),
      view.leftOut > 0 && h("p.note", {}, leftOut),
      this.groups.length ? this.grid : h("p.empty", {}, "No row passes the filters."),
      end,
    );
    const onSight = (entries) => {
      if (!entries.at(-1).isIntersecting || !this.drawMore()) return;
      this.watcher.unobserve(end); // If it is still in sight, this is then called again
      this.watcher.observe(end);
    };
    this.watcher = new IntersectionObserver(onSight, { root: page.main, rootMargin: "600px" });
    this.watcher.observe(end);
    this.drawMore();
  }

  drawGroup(group) {
    const cards = group.slice(0, SHOWN_OF_A_GROUP).map((row) => new Card(row, group, this.page));
    const elements = cards.map((card) => card.element);
    this.cards.push(...cards);
    if (group.length === 1) return elements[0];
    const labels = new Set(group.filter((row) => row.label).map((row) => JSON.stringify([...row.label].sort())));
    return h(
      "section.group",
      {},
      h(
        "div.line",
        {},
        h("h3", {}, `${group.length.toLocaleString("en")} copies`),
        this.page.data.canRelabel && labels.size > 1 && h("span.chip.flag", {}, "the labels differ"),
        group.length > cards.length && h("span.hint", {}, `${cards.length} are shown. “Keep only this one” drops all others.`),
        button(".plain", "Keep all", () => this.page.keepOf(group, group)),
      ),
      h("div.grid", {}, elements),
    );
  }

  // Gives whether there were more.
  drawMore() {
    const before = this.cards.length;
    while (this.drawn < this.groups.length && this.cards.length < before + AT_A_TIME) {
      this.grid.append(this.drawGroup(this.groups[this.drawn++]));
    }
    return this.cards.length > before;
  }

  // The next card, or with `down` the nearest in the next line. A `step` of -1 goes back.
  beside(card, step, down = false) {
    const start = this.cards.indexOf(card);
    if (start + AT_A_TIME / 2 > this.cards.length) this.drawMore();
    const next = step > 0 ? this.cards.slice(start + 1) : this.cards.slice(0, start).reverse();
    if (!down) return next[0];
    const top = (other) => other.element.getBoundingClientRect().top;
    const gap = (other) => Math.abs(other.element.getBoundingClientRect().left - card.element.getBoundingClientRect().left);
    const first = next.find((other) => top(other) !== top(card));
    return first && next.filter((other) => top(other) === top(first)).sort((one, other) => gap(one) - gap(other))[0];
  }
}

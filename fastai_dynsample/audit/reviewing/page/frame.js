// All that stands around the view: the progress, the tabs, the filters, the selection and the files.

class Frame {
  constructor(page) {
    this.page = page;
    this.progress = h("progress", { "aria-label": "Progress" });
    this.done = h("span.done");
    this.undo = button(".undo", "Undo", () => page.undo(), "U");
    this.tabs = [null, ...page.data.views].map((view, at) => {
      const tab = button("", view?.title ?? "Summary", () => page.open(view), String(at + 1));
      return { view, tab, left: tab.appendChild(h("span.left")) };
    });
    this.filters = this.makeFilters();
    this.selection = h("div.selection");
    this.message = h("span.message", { role: "status" });
    this.status = h("span.status");
    this.top = [this.makeHeader(), h("nav", {}, this.tabs.map(({ tab }) => tab)), this.filters];
    this.bottom = [this.selection, h("footer", {}, this.status, this.message, this.makeHints())];
  }

  makeHeader() {
    const { page } = this;
    const file = h("input", { type: "file", accept: ".json", hidden: true, onchange: () => this.load(file) });
    return h(
      "header",
      {},
      h("h1", {}, page.data.title),
      h("div.progress", {}, this.progress, this.done),
      h(
        "div.tools",
        {},
        this.undo,
        button(".download", "Download decisions", () => this.download()),
        button(".load", "Load", () => file.click()),
        button(".theme", "Theme", () => page.switchTheme()),
        file,
      ),
    );
  }

  makeFilters() {
    const { page } = this;
    const rows = page.data.views.flatMap((view) => view.rows);
    const filter = (name, all, values) => {
      const options = [["", all], ...values.map((value) => [value, value])];
      return values.length > 1 && select(name, options, (value) => page.filter(name, value));
    };
    const oninput = (event) => page.filter("search", event.target.value);
    this.search = h("input", { type: "search", placeholder: "Search", "aria-label": "search", oninput });
    this.all = button(".plain.all", "", () => page.selectAll(), "Ctrl+A");
    const labels = new Set(rows.flatMap((row) => row.label ?? []));
    return h(
      "div.filters",
      {},
      this.search,
      filter("split", "All splits", [...new Set(rows.map((row) => row.split))]),
      !["numbers", "answers"].includes(page.data.task) && filter("class", "All labels", [...labels].sort(new Intl.Collator("en", { numeric: true }).compare)),
      filter("decision", "Any decision", ["undecided", "keep", "drop", "accept"]),
      this.all,
    );
  }

  makeHints() {
    const hints = [["K", "keep"], ["D", "drop"], ...(this.page.data.canRelabel ? [["A", "accept"], ["L", "label"]] : [])];
    const all = button(".plain", "All keys", () => showKeys(this.page.root), "?");
    return h("span.hints", {}, hints.map(([key, what]) => h("span", {}, h("kbd", {}, key), what)), all);
  }

  say(text) {
    this.message.textContent = text;
  }

  download() {
    const href = URL.createObjectURL(new Blob([this.page.decisions.asFile()], { type: "application/json" }));
    h("a", { href, download: "decisions.json" }).click();
    this.say("In Python, audit.read_decisions reads that file.");
  }

  async load(input) {
    const [file] = input.files;
    try {
      this.say(`Loaded ${counted(this.page.decisions.load(await file.text()), "decision")}.`);
    } catch (error) {
      openDialog(this.page.root, "Nothing was loaded", h("p", {}, `${file.name}: ${error.message}.`));
    }
    input.value = "";
  }

  refresh() {
    const { page } = this;
    const left = (rows) => rows.filter((row) => !page.decisions.of(row)).length;
    const [all, done] = [page.findings.length, page.findings.length - left(page.findings)];
    Object.assign(this.progress, { max: all || 1, value: done });
    this.done.textContent = `${done.toLocaleString("en")} of ${all.toLocaleString("en")} decided`;
    this.undo.disabled = !page.decisions.history.length;
    for (const { view, tab, left: count } of this.tabs) {
      tab.setAttribute("aria-current", view === page.view);
      if (view === page.view) tab.parentNode.scrollLeft = tab.offsetLeft - 100;
      count.textContent = view ? (left(view.rows) || "✓").toLocaleString("en") : "";
    }
    this.filters.hidden = !page.list;
    this.all.textContent = `Select all ${page.list?.rows.length.toLocaleString("en")}`;
    this.refreshSelection();
    const { text, isSafe } = page.status();
    this.status.textContent = text;
    this.status.classList.toggle("unsafe", !isSafe);
  }

  refreshSelection() {
    const { page } = this;
    const rows = [...page.selected];
    this.selection.hidden = !rows.length;
    if (same(this.selectedIds, rows.map((row) => row.id))) return; // A click would miss a button that was replaced
    this.selectedIds = rows.map((row) => row.id);
    fill(
      this.selection,
      h("b", {}, `${rows.length.toLocaleString("en")} selected`),
      actions(() => rows, page, rows.some((row) => hasSuggestion(row, page.data))),
      button(".undecided", "Take back", () => page.act("undecided", rows), "Backspace"),
      button(".plain", "Select none", () => page.selectNone(), "Esc"),
    );
  }
}

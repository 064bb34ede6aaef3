// Choosing a label, and the list of keys.

const MOST_CHOICES = 200;

const KEYS = [
  ["K", "Keep the row as it is"],
  ["D", "Drop it"],
  ["A", "Accept the suggested label"],
  ["L", "Choose another label"],
  ["O", "Keep only this copy, and drop the rest"],
  ["Backspace", "Take the decision back"],
  ["U", "Undo"],
  ["← → ↑ ↓", "Go to another row"],
  ["Enter", "Enlarge"],
  ["X", "Select the row. With Shift, all since the last one"],
  ["Ctrl+A", "Select all that the filters show"],
  ["Esc", "Select none"],
  ["1 to 7", "Go to a view"],
  ["/", "Search"],
];

function showKeys(parent) {
  const lines = KEYS.map(([key, what]) => [h("dt", {}, h("kbd", {}, key)), h("dd", {}, what)]);
  openDialog(parent, "Keys", h("dl.keys", {}, lines), h("p.hint", {}, "With a selection, a key decides all of it."));
}

// The names that hold what is typed, with an exact match first; and what is typed, if it is a new name.
function matching(names, typed) {
  const text = typed.trim();
  const rank = (name) => (name === text ? 0 : name.toLowerCase() === text.toLowerCase() ? 1 : 2);
  const found = names.filter((name) => name.toLowerCase().includes(text.toLowerCase()));
  found.sort((first, second) => rank(first) - rank(second));
  return { found: found.slice(0, MOST_CHOICES), more: found.length > MOST_CHOICES, fresh: !names.includes(text) && text };
}

// A field that narrows a list of names. Enter picks the first.
function namePicker(names, noun, isPicked, pick) {
  const list = h("div.choices");
  const draw = () => {
    const { found, more, fresh } = matching(names(), field.value);
    const choice = (name, text) => {
      const onclick = () => (pick(name), (field.value = ""), draw(), field.focus());
      return h("button", { type: "button", "aria-pressed": isPicked(name), onclick }, text);
    };
    const others = more && h("p.hint", {}, "Type to find the others.");
    fill(list, found.map((name) => choice(name, name)), fresh && choice(fresh, `New ${noun}: ${fresh}`), others);
  };
  const onkeydown = (event) => {
    if (event.key !== "Enter" || event.isComposing || !field.value.trim()) return;
    event.preventDefault();
    list.querySelector("button").click();
  };
  const field = h("input", { type: "text", placeholder: `Find or add a ${noun}`, "aria-label": noun, oninput: draw, onkeydown });
  draw();
  return [field, list];
}

function classForm(names, start, done) {
  return h("div.picker", {}, namePicker(() => names, "class", (name) => name === start?.[0], (name) => done([name])));
}

function formOf(fields, label, done) {
  const onsubmit = (event) => (event.preventDefault(), done(label()));
  return h("form", { onsubmit }, fields, h("button.accept", {}, "Set the label"));
}

function tagsForm(names, start, done) {
  const tags = new Set(start ?? []);
  const toggle = (name) => tags.delete(name) || tags.add(name);
  const picker = namePicker(() => [...new Set([...tags, ...names])], "tag", (name) => tags.has(name), toggle);
  return formOf(picker, () => [...tags], done);
}

function numbersForm(names, start, done) {
  const fields = names.map((_, at) => h("input", { type: "number", step: "any", required: true, value: start?.[at] ?? "" }));
  const lines = fields.map((field, at) => h("label", {}, names.length > 1 ? names[at] : "Number", field));
  return formOf(lines, () => fields.map((field) => String(field.valueAsNumber)), done);
}

function chooseLabel(parent, task, names, rows, start, chosen) {
  const done = (label) => (dialog.close(), chosen(label));
  const form = { classes: classForm, tags: tagsForm, numbers: numbersForm }[task](names, start, done);
  const dialog = openDialog(parent, `The label of ${rows.length > 1 ? counted(rows.length, "row") : rows[0].key}`, form);
  form.querySelector("input").focus();
}

// The files of this folder are joined into one module, in the order of `SCRIPTS` in pages.py.
// This one makes elements. Every string becomes a text node, so nothing in the data is ever read as markup.

function h(spec, properties = {}, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(properties)) {
    if (name.includes("-") || name === "role") element.setAttribute(name, value);
    else element[name] = value;
  }
  fill(element, ...children);
  return element;
}

function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
}

function button(spec, text, onclick, key) {
  const element = h(`button${spec}`, { type: "button", onclick }, text);
  if (key) element.title = `Key: ${key}`;
  return element;
}

function select(name, options, onchange) {
  const entries = options.map(([value, text]) => h("option", { value }, text));
  return h("select", { name, "aria-label": name, onchange: (event) => onchange(event.target.value) }, entries);
}

function tableOf([head, ...lines]) {
  const cell = (tag, value) => h(tag, {}, typeof value === "number" ? value.toLocaleString("en") : value);
  const line = (tag, values) => h("tr", {}, values.map((value) => cell(tag, value)));
  return h("div.table", {}, h("table", {}, line("th", head), lines.map((values) => line("td", values))));
}

function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

// Shows a dialog over `parent`, and removes it when it closes.
function openDialog(parent, title, ...children) {
  const close = button(".plain", "Close", () => dialog.close(), "Esc");
  const dialog = h("dialog", { "aria-label": title }, h("div.line", {}, h("h2", {}, title), close), children);
  dialog.addEventListener("close", () => dialog.remove());
  dialog.addEventListener("mousedown", (event) => {
    const box = dialog.getBoundingClientRect();
    const { clientX: x, clientY: y } = event;
    if (event.target === dialog && (x < box.left || x > box.right || y < box.top || y > box.bottom)) dialog.close();
  });
  parent.append(dialog);
  dialog.showModal();
  return dialog;
}

// Starts the page of a notebook widget. An edit stays in the browser until the kernel says that it has it.

const RESEND_MS = 10000;

class Kernel {
  constructor(model, decisions) {
    Object.assign(this, { model, decisions, edits: decisions.edits, sent: null, error: "" });
  }

  // One message is under way at a time, so a slow save gathers the edits that are made meanwhile.
  send() {
    if (this.sent || !this.edits.byId.size) return;
    const changes = Object.fromEntries([...this.edits.byId].map(([id, { value }]) => [id, value]));
    this.sent = { token: Math.random(), changes };
    this.timer = setTimeout(() => ((this.sent = null), this.send()), RESEND_MS);
    this.model.send(this.sent);
  }

  answered({ token, error, known }) {
    if (token !== this.sent?.token) return;
    this.error = error;
    if (!error) {
      for (const [id, sent] of Object.entries(this.sent.changes)) {
        if (same(this.edits.byId.get(id)?.value, sent)) this.edits.forget(id);
      }
      clearTimeout(this.timer);
      this.sent = null;
      this.decisions.known = known;
    }
    this.decisions.tell();
  }

  status() {
    const [waiting, file] = [this.edits.byId.size, this.model.get("file")];
    if (this.error) return { isSafe: false, text: `Not saved: ${this.error}` };
    if (waiting) return { isSafe: this.edits.areStored, text: `Waiting for the kernel to take ${counted(waiting, "decision")}.` };
    if (file) return { isSafe: true, text: `Saved in ${file}.` };
    return { isSafe: true, text: "Decisions go to the audit. Call audit.save(file) to keep them in a file too." };
  }
}

// Notebooks name their themes in many ways, but a dark one always has light text.
function followTheme(el) {
  const follow = () => {
    const [red, green, blue] = getComputedStyle(el).color.match(/[\d.]+/g)?.map(Number) ?? [];
    el.style.colorScheme = red + green + blue > 384 ? "dark" : "light";
  };
  const watchers = [new MutationObserver(follow), new ResizeObserver(follow)];
  for (const root of [document.documentElement, document.body]) watchers[0].observe(root, { attributes: true });
  watchers[1].observe(el);
  return () => watchers.forEach((watcher) => watcher.disconnect());
}

function render({ model, el }) {
  const data = withRows(JSON.parse(model.get("data")));
  const decisions = new Decisions(data, model.get("known"), new Edits(`widget/${data.id}`));
  const kernel = new Kernel(model, decisions);
  const page = new Page(decisions, () => kernel.status());
  decisions.listeners.push(() => kernel.send());
  const onState = () => ((decisions.known = model.get("known")), decisions.tell());
  model.on("change:known", onState);
  model.on("change:file", onState);
  model.on("msg:custom", (answer) => kernel.answered(answer));

  const host = h("div", { "data-lm-suppress-shortcuts": "true" }); // JupyterLab then leaves the keys alone
  page.root.classList.add("in-notebook");
  host.attachShadow({ mode: "open" }).append(h("style", {}, model.get("styles")), page.root);
  el.append(host);
  kernel.send(); // What an earlier kernel never took
  const stopFollowing = followTheme(el);
  return () => (stopFollowing(), clearTimeout(kernel.timer));
}

export default { render };

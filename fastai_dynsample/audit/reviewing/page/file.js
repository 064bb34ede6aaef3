// Starts the page of an HTML file, whose decisions stay in the browser until they are downloaded.

// If a local file asks for its storage as it loads, Chromium at times gives it an empty one that is never saved.
// A question to the browser's own process first lets that learn of this page.
try {
  await indexedDB.databases();
} catch {
  // Storage is forbidden, which the status line will say
}

const { data, known } = JSON.parse(document.getElementById("audit").textContent);
const edits = new Edits(`file/${data.id}`);
const decisions = new Decisions(withRows(data), known, edits);

const page = new Page(decisions, () => ({
  isSafe: edits.areStored,
  text: edits.areStored
    ? "Decisions are kept in this browser. Download them when you are done."
    : "This browser cannot keep the decisions. Download them before you leave.",
}));

addEventListener("storage", () => (edits.reload(), decisions.tell())); // From another tab
addEventListener("beforeunload", (event) => edits.byId.size && !edits.areStored && event.preventDefault());
addEventListener("keydown", (event) => page.press(event)); // Those that come while nothing has the focus
document.title = data.title;
document.body.append(page.root);

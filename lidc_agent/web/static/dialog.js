// Asks before an action that cannot be undone.

import { h } from "./dom.js";

// A question is { title, text, action, fields }, and a field is { label, ...its input's attributes }.
// `answer` gets the fields' values by name, or null.
export function dialog({ title, text, action, fields = [] }, answer) {
  const field = ({ label, ...input }) => h("label", null, label, h("input", input));
  const close = ({ target }, how = "") => target.closest("dialog").close(how);
  const onClose = ({ target }) => answer(target.returnValue ? Object.fromEntries(new FormData(target.querySelector("form"))) : null);

  function onSubmit(event) {
    event.preventDefault();
    close(event, "yes");
  }

  return h(
    "dialog",
    { "aria-labelledby": "question", onVnodeMounted: ({ el }) => el.showModal(), onClose },
    h(
      "form",
      { onSubmit },
      h("h2", { id: "question" }, title),
      h("p.muted", null, text),
      fields.map(field),
      h("div.buttons", null, h("button", { type: "button", onClick: close }, "Back"), h("button.primary", null, action)),
    ),
  );
}

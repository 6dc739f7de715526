// Questions and notices.

import { el } from "./dom.js";

/** Resolves to the form's data, or to null if the operator backs out. With `required`, there is no backing out. */
export function ask({ title, body, yes, required = false }) {
  const dialog = el("dialog", { "aria-label": title });
  const form = el("form", { method: "dialog" },
    el("h2", {}, title),
    body,
    el("div", { class: "buttons" },
      !required && el("button", { type: "button", onclick: () => dialog.close() }, "Cancel"),
      el("button", { class: "primary", value: "yes" }, yes)));
  dialog.append(form);
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      const agreed = dialog.returnValue === "yes";
      if (required && !agreed) return dialog.showModal();
      dialog.remove();
      resolve(agreed ? new FormData(form) : null);
    };
  });
}

const notices = document.body.appendChild(el("div", { id: "notices", role: "status" }));

/** Good news fades. Bad news stays until it is dismissed. */
export function notify(text, tone = "ok") {
  const dismiss = () => notice.remove();
  const notice = el("div", { class: `banner ${tone}` },
    el("span", {}, text),
    el("button", { "aria-label": "Dismiss", onclick: dismiss }, "×"));
  notices.append(notice);
  if (tone === "ok") setTimeout(dismiss, 6000);
}

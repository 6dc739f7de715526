// Calls to the console. Paths are relative, so the pages also work under a proxy's prefix.

import { ask } from "./dialogs.js";
import { el } from "./dom.js";

// Session storage belongs to one tab and one origin. A cookie would go to every port of the host, and unasked.
const TOKEN = "token";
let signingIn = null;

/** Resolves to the reply's JSON, asking for the token first if one is needed. Throws the API's own message. */
export async function api(method, path, body, { timeoutMs } = {}) {
  for (;;) {
    const token = sessionStorage.getItem(TOKEN);
    const response = await fetch(path, {
      method,
      headers: { ...(token && { authorization: `Bearer ${token}` }), ...(body && { "content-type": "application/json" }) },
      body: body && JSON.stringify(body),
      signal: timeoutMs && AbortSignal.timeout(timeoutMs),
    }).catch(() => {
      throw new Error(`No reply from ${location.host}.`);
    });
    if (response.ok) return response.json();
    if (response.status !== 401) {
      const reply = await response.json().catch(() => null); // a proxy's error page is not JSON
      throw new Error(reply?.error?.message ?? `${location.host} answered HTTP ${response.status}.`);
    }
    if (token === sessionStorage.getItem(TOKEN)) await (signingIn ??= signIn(Boolean(token)));
  }
}

async function signIn(wasWrong) {
  const form = await ask({
    title: "Sign in",
    yes: "Sign in",
    required: true,
    body: [
      el("label", {}, "CONSOLE_TOKEN",
        el("input", {
          name: "token", type: "password", autocomplete: "current-password", required: true,
          pattern: "[ -~]+", title: "One line of ASCII",
        })),
      wasWrong ? el("p", { class: "bad" }, "The token is wrong.") : el("p", { class: "dim" }, "It is kept in this tab only."),
    ],
  });
  sessionStorage.setItem(TOKEN, form.get("token").trim());
  signingIn = null;
}

// The JSON API client, and toast notifications.
"use strict";

// Store the URL's token for write requests, and remove it from the address bar.
{
  const url = new URL(location);
  if (url.searchParams.has("token")) {
    localStorage.setItem("rig-token", url.searchParams.get("token"));
    url.searchParams.delete("token");
    history.replaceState(null, "", url);
  }
}

/** Resolves to the response body, or rejects with a message for the user. `body` is JSON, FormData or a file. */
async function callApi(method, path, body) {
  const headers = { Authorization: `Bearer ${localStorage.getItem("rig-token")}` };
  if (body !== undefined && !(body instanceof FormData || body instanceof Blob)) {
    headers["Content-Type"] = "application/json";
    body = JSON.stringify(body);
  }
  const response = await fetch(path, { method, headers, body }).catch(() => {
    throw new Error("The console does not answer. Is `rig serve` still running?");
  });
  const text = await response.text();
  const responseBody = text && response.headers.get("Content-Type")?.includes("json") ? JSON.parse(text) : text;
  if (!response.ok) throw Object.assign(new Error(responseBody.detail ?? responseBody), { status: response.status, responseBody });
  return responseBody;
}

/** `kind` is pass, warn or fail. A failure stays until it is clicked. */
function showToast(text, kind = "pass") {
  const toasts = document.querySelector("#toasts");
  const element = Object.assign(document.createElement("div"), { className: `toast ${kind}`, textContent: text });
  [...toasts.children].find((toast) => toast.textContent === text)?.remove();
  element.addEventListener("click", () => element.remove());
  toasts.append(element);
  if (kind !== "fail") setTimeout(() => element.remove(), 5000);
}

// The pages work without this file. It keeps live ones current, and asks before a deletion.
"use strict";

let sentAt = -Infinity;

document.addEventListener("submit", (event) => {
  // The second click of a double click would cancel the answer to the first.
  if (event.timeStamp - sentAt < 1000) return event.preventDefault();
  const question = event.submitter?.dataset.confirm;
  if (question && !window.confirm(question)) return event.preventDefault();
  if (event.target.method === "post") sentAt = event.timeStamp;
});

// What a control does, which stays the same when the page is updated around it.
function purpose(control) {
  const form = control.form ? [control.form.getAttribute("action"), ...new FormData(control.form)] : [];
  return [control.tagName, control.getAttribute("href") ?? control.className, ...form].join();
}

function replaceKeepingFocus(region, fresh) {
  const focused = region.contains(document.activeElement) && document.activeElement;
  const alike = (root) => [...root.querySelectorAll(focused.tagName)].filter((one) => purpose(one) === purpose(focused));
  const place = focused && alike(region).indexOf(focused);
  region.replaceWith(fresh);
  if (focused) alike(fresh)[place]?.focus({ preventScroll: true });
}

function followLog(distanceFromEnd, position) {
  const log = document.querySelector(".log");
  if (log) log.scrollTop = distanceFromEnd < 20 ? log.scrollHeight : position;
}

function isBusy(region) {
  const typing = region.contains(document.activeElement) && document.activeElement.matches("input, select");
  return document.hidden || typing || region.matches(":active") || !getSelection().isCollapsed;
}

// An element with data-live="SECONDS" is replaced by the server's next version of it.
async function refresh(region) {
  if (isBusy(region)) return;
  const answer = await fetch(region.dataset.source || location.href, { headers: { "X-Live-Update": "1" } });
  document.getElementById("ended").hidden = !answer.redirected;
  if (answer.redirected) return;
  const page = new DOMParser().parseFromString(await answer.text(), "text/html");
  const fresh = page.getElementById(region.id);
  if (!fresh) throw new Error(`The server answered ${answer.status}.`);
  if (isBusy(region)) return;
  for (const open of region.querySelectorAll("details[id][open]")) {
    page.getElementById(open.id)?.setAttribute("open", "");
  }
  if (fresh.isEqualNode(region)) return;
  const log = region.querySelector(".log");
  const place = log ? [log.scrollHeight - log.scrollTop - log.clientHeight, log.scrollTop] : [0, 0];
  replaceKeepingFocus(region, fresh);
  followLog(...place);
}

function keepLive() {
  const region = document.querySelector("[data-live]");
  if (!region) return;
  setTimeout(async () => {
    const offline = document.getElementById("offline");
    await refresh(region).then(() => { offline.hidden = true; }, () => { offline.hidden = false; });
    keepLive();
  }, region.dataset.live * 1000);
}

followLog(0, 0);
keepLive();

// Polls for updates and adds copy buttons. Every page also works without this script.

const FOCUSABLE_SELECTOR = "a, button, [tabindex]";
const SCROLL_TOLERANCE_PIXELS = 40;

const pauseButton = document.querySelector("[data-pause]");

const sleep = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));
const isPausePressed = () => pauseButton?.getAttribute("aria-pressed") === "true";
const isPaused = () => document.hidden || isPausePressed();
const hasOpenPopover = (region) => region.querySelector(":popover-open") !== null;

// Returns null unless the status is 200, so that polling continues while the server restarts.
async function tryFetch(url, headers = {}) {
  const response = await fetch(url, { headers, redirect: "error" }).catch(() => null);
  return response?.status === 200 ? { text: await response.text(), headers: response.headers } : null;
}

// Replaces the region's children, and moves the focus to the equivalent new element.
function replaceContent(region, newRegion) {
  const getFocusKey = (element) => element.getAttribute("href") ?? element.id + element.textContent;
  const focusKey = region.contains(document.activeElement) && getFocusKey(document.activeElement);
  region.replaceChildren(...newRegion.childNodes);
  [...region.querySelectorAll(FOCUSABLE_SELECTOR)]
    .find((element) => getFocusKey(element) === focusKey)
    ?.focus({ preventScroll: true });
}

async function pollRegion(region) {
  let currentHtml = region.innerHTML;
  let etag = "";
  while (true) {
    await sleep(Number(region.dataset.pollSeconds));
    if (isPaused() || hasOpenPopover(region)) continue;
    const response = await tryFetch(region.dataset.pollUrl, { "If-None-Match": etag });
    if (!response || hasOpenPopover(region)) continue;
    etag = response.headers.get("ETag") ?? "";
    const newRegion = new DOMParser().parseFromString(response.text, "text/html").getElementById(region.id);
    if (newRegion && newRegion.innerHTML !== currentHtml) {
      currentHtml = newRegion.innerHTML;
      replaceContent(region, newRegion);
    }
  }
}

async function pollLog(logElement) {
  let { chunkCount } = logElement.dataset;
  let hasEnded = false;
  logElement.scrollTop = logElement.scrollHeight;
  while (!hasEnded) {
    await sleep(1);
    const response = isPaused() ? null : await tryFetch(`${logElement.dataset.logUrl}?after=${chunkCount}`);
    if (!response) continue;
    const update = JSON.parse(response.text);
    const pixelsBelow = logElement.scrollHeight - logElement.scrollTop - logElement.clientHeight;
    if (update.text) logElement.append(update.text);
    if (pixelsBelow < SCROLL_TOLERANCE_PIXELS) logElement.scrollTop = logElement.scrollHeight;
    chunkCount = update.pieces;
    hasEnded = update.ended;
  }
}

for (const region of document.querySelectorAll("[data-poll-url]")) pollRegion(region);
for (const logElement of document.querySelectorAll("[data-log-url]")) pollLog(logElement);

if (pauseButton) {
  pauseButton.hidden = false;
  pauseButton.onclick = () => pauseButton.setAttribute("aria-pressed", !isPausePressed());
}

for (const button of navigator.clipboard ? document.querySelectorAll("[data-copy]") : []) {
  button.hidden = false;
  button.onclick = async () => {
    await navigator.clipboard.writeText(button.previousElementSibling.textContent);
    button.textContent = "Copied";
    await sleep(2);
    button.textContent = "Copy";
  };
}

// A double click must not submit a form twice.
document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (form.dataset.submitted) return event.preventDefault();
  form.dataset.submitted = "true";
  await sleep(2);
  delete form.dataset.submitted;
});

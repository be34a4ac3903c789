import { call, pause, showTrouble } from "./api.js";

async function signIn(key) {
  try {
    await call("POST", "/login", { key });
  } catch (error) {
    return showTrouble(error.message);
  }
  if (location.pathname === "/login") location.replace("/");
  else location.reload();
}

// The key comes after a #, which browsers send to no server. It leaves the address bar at once.
function signInFromLink() {
  const [, key] = location.hash.match(/^#key=(.+)/) ?? [];
  if (!key) return;
  history.replaceState(null, "", location.pathname);
  signIn(decodeURIComponent(key));
}

const signInForm = document.getElementById("sign-in");
if (signInForm) {
  signInForm.onsubmit = (event) => {
    event.preventDefault();
    signIn(document.getElementById("key").value);
  };
  addEventListener("hashchange", signInFromLink);
  signInFromLink();
}

for (const element of document.querySelectorAll("time")) {
  const time = new Date(element.dateTime);
  const parts = { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" };
  if (Date.now() - time > 300 * 86400e3) parts.year = "numeric";
  element.textContent = time.toLocaleString(undefined, parts);
}

const chooser = document.getElementById("choose");
if (chooser) {
  const button = document.getElementById("compare");
  const chosen = () => [...chooser.querySelectorAll(":checked")].map((box) => box.value);
  const update = () => (button.disabled = chosen().length !== 2);
  chooser.onchange = update;
  addEventListener("pageshow", update);
  button.onclick = () => {
    const [second, first] = chosen();
    location.assign(`/compare?${new URLSearchParams({ first, second })}`);
  };
}

async function keepFresh(activity) {
  for (;;) {
    await pause(3);
    // Replacing what holds the focus would send a keyboard user back to the top.
    if (document.hidden || activity.contains(document.activeElement)) continue;
    try {
      activity.innerHTML = await call("GET", "/activity");
      showTrouble("");
    } catch (error) {
      if (error.status === 401) return location.reload();
      showTrouble(`The queue and the workers may be out of date. ${error.message}`);
    }
  }
}

const activity = document.getElementById("activity");
if (activity) keepFresh(activity);

import { address, call, showTrouble } from "./api.js";
import { keepFresh } from "./live.js";

async function signIn(key) {
  try {
    await call("POST", "/login", { key });
  } catch (error) {
    return showTrouble(error.message);
  }
  if (location.pathname.endsWith("/login")) location.replace(address("/"));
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

function showLocalTimes() {
  for (const element of document.querySelectorAll("time")) {
    const time = new Date(element.dateTime);
    const parts = { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" };
    if (Date.now() - time > 300 * 86400e3) parts.year = "numeric";
    element.textContent = time.toLocaleString(undefined, { ...parts, timeZoneName: "short" });
  }
}

function offerComparison() {
  const button = document.getElementById("compare");
  if (!button) return;
  const chosen = [...document.querySelectorAll(".choice :checked")].map((box) => box.value);
  const [second, first] = chosen;
  button.disabled = chosen.length !== 2;
  button.onclick = () => location.assign(address(`/compare?${new URLSearchParams({ first, second })}`));
}

showLocalTimes();
for (const event of ["change", "pageshow"]) addEventListener(event, offerComparison);
if (document.getElementById("results")) {
  keepFresh(() => {
    showLocalTimes();
    offerComparison();
  });
}

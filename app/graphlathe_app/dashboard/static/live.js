// Keeps an open overview or list up to date, without disturbing whoever is using it.

import { call, pause, showTrouble } from "./api.js";

const identity = (element) => {
  const names = ["id", "href", "value", "aria-label"];
  return [element.tagName, ...names.map((name) => element.getAttribute(name))].join(" ");
};

// The focus, the ticks and the tables' scrolling carry over to the new content.
function replaceContent(region, html) {
  const all = (selector) => [...region.querySelectorAll(selector)];
  const focused = identity(document.activeElement);
  const rank = all("*").filter((e) => identity(e) === focused).indexOf(document.activeElement);
  const ticked = new Set(all(":checked").map(identity));
  const scrolled = new Map(all(".scroller").map((table) => [identity(table), table.scrollLeft]));
  region.innerHTML = html;
  for (const box of all("[type=checkbox]")) box.checked = ticked.has(identity(box));
  for (const table of all(".scroller")) table.scrollLeft = scrolled.get(identity(table)) ?? 0;
  all("*").filter((e) => identity(e) === focused)[rank]?.focus({ preventScroll: true });
}

async function refresh(onChange) {
  const main = document.getElementById("main");
  if ((await call("GET", "/state")) !== main.dataset.state) {
    const page = new DOMParser().parseFromString(await call("GET", location.href), "text/html");
    replaceContent(document.getElementById("results"), page.getElementById("results").innerHTML);
    main.dataset.state = page.getElementById("main").dataset.state;
    return onChange();
  }
  const activity = document.getElementById("activity");
  if (activity) replaceContent(activity, await call("GET", "/activity"));
}

export async function keepFresh(onChange) {
  for (;;) {
    await pause(2);
    if (document.hidden) continue;
    try {
      await refresh(onChange);
      showTrouble("");
    } catch (error) {
      if (error.status === 401) return location.reload();
      showTrouble(`This page may be out of date. ${error.message}`);
    }
  }
}

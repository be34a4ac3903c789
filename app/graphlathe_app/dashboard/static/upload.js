import { call, showTrouble, startJob } from "./api.js";

const ids = ["upload", "name", "tags", "chosen", "optimize", "stop"];
const [form, name, tags, chosen, optimize, stop] = ids.map((id) => document.getElementById(id));
const pickers = [...form.querySelectorAll("[type=file]")];
const [program] = pickers;
const invitation = chosen.textContent;
const [zone, bar, status] = [".drop", "progress", "[role=status]"].map((s) => form.querySelector(s));

const commaList = (text) => text.split(",").map((item) => item.trim()).filter(Boolean);

function shapes(text) {
  const entries = text.replace(/\s*([=,])\s*/g, "$1").split(/[\s;]+/);
  return Object.fromEntries(
    entries.map((entry) => {
      const [, input, sizes] = entry.match(/^([^=]+)=(\d+(?:[,x]\d+)*),?$/) ?? [];
      if (!input) throw new Error(`Shapes: write "${entry}" as INPUT=SIZES, as in x=8,3,224,224.`);
      return [input, sizes.split(/[,x]/).map(Number)];
    }),
  );
}

const READERS = {
  integer: Number,
  number: Number,
  array: commaList,
  object: shapes,
};

// JSON spells what the short forms cannot, such as a name that holds a comma.
function read(text, kind) {
  try {
    if (/^[[{]/.test(text)) return JSON.parse(text);
  } catch {}
  return (READERS[kind] ?? String)(text);
}

function options() {
  const given = {};
  for (const field of form.querySelectorAll("[data-kind]")) {
    const text = field.value.trim();
    if (field.type === "checkbox") given[field.name] = field.checked;
    else if (text) given[field.name] = read(text, field.dataset.kind);
  }
  return given;
}

function showChoice() {
  const [file] = program.files;
  chosen.textContent = file?.name ?? invitation;
  name.placeholder = file?.name.replace(/\.[^.]*$/, "") ?? "The file's name";
  showTrouble("");
}

program.onchange = showChoice;
addEventListener("pageshow", () => {
  showChoice();
  if (!stop.hidden) setBusy(false);
});
// A browser cannot point at a mistake in a closed section, so it would say nothing.
form.addEventListener("invalid", ({ target }) => target.closest("details")?.toggleAttribute("open", true), true);
// Anywhere on the page, since a near miss would make the browser open the file instead.
document.ondragover = (event) => {
  event.preventDefault();
  zone.classList.add("over");
};
document.ondragleave = () => zone.classList.remove("over");
document.ondrop = (event) => {
  zone.classList.remove("over");
  const { files } = event.dataTransfer;
  if (pickers.indexOf(event.target) > 0 || !files.length) return;
  event.preventDefault();
  if (files.length > 1) return showTrouble("Drop one file at a time.");
  program.files = files;
  showChoice();
};

// Correcting an option should not send gigabytes again.
const uploaded = new WeakMap();

// A browser refuses to read a file that has changed since it was chosen.
async function requireUnchanged(picker) {
  const [file] = picker.files;
  const reader = file.stream().getReader();
  try {
    await reader.read();
    reader.cancel();
  } catch {
    picker.value = "";
    showChoice();
    throw new Error(`${file.name} has changed since you chose it. Choose it again.`);
  }
}

async function send(picker, signal) {
  const [file] = picker.files;
  if (!file) return form.querySelector(`[data-kept=${picker.name}]:checked`)?.value;
  await requireUnchanged(picker);
  if (file.size > form.dataset.largest) {
    throw new Error(`${file.name} is past this service's upload limit of ${form.dataset.limit}.`);
  }
  const onProgress = (share) => {
    bar.value = share;
    status.textContent = share < 1 ? `Uploading: ${Math.floor(100 * share)}%` : "Checking the file";
  };
  if (!uploaded.has(file)) {
    const collection = picker === program ? "programs" : "inputs";
    const path = `/v1/${collection}?${new URLSearchParams({ name: file.name })}`;
    try {
      uploaded.set(file, (await call("POST", path, file, { onProgress, signal })).id);
    } catch (error) {
      await requireUnchanged(picker);
      throw error;
    }
  }
  return uploaded.get(file);
}

function setBusy(busy) {
  optimize.disabled = busy;
  stop.hidden = bar.hidden = !busy;
  bar.value = 0;
  status.textContent = "";
}

form.onsubmit = async (event) => {
  event.preventDefault();
  const controller = new AbortController();
  stop.onclick = () => controller.abort();
  showTrouble("");
  setBusy(true);
  try {
    const request = {
      options: options(),
      model_name: name.value.trim() || null,
      tags: read(tags.value.trim(), "array"),
    };
    for (const picker of pickers) request[picker.name] = await send(picker, controller.signal);
    await startJob(request); // The form stays busy until the job's page has replaced it.
  } catch (error) {
    showTrouble(error.message);
    setBusy(false);
  }
};

import { call, showTrouble, startJob } from "./api.js";

const ids = ["upload", "program", "inputs", "name", "tags", "chosen", "optimize", "stop"];
const [form, program, inputs, name, tags, chosen, optimize, stop] = ids.map((id) =>
  document.getElementById(id),
);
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

const READERS = { string: String, integer: Number, number: Number, array: commaList, object: shapes };

function options() {
  const given = {};
  for (const field of form.querySelectorAll("[data-kind]")) {
    const text = field.value.trim();
    if (field.checked) given[field.name] = true;
    else if (field.type !== "checkbox" && text) given[field.name] = READERS[field.dataset.kind](text);
  }
  return given;
}

function showChoice() {
  const [file] = program.files;
  chosen.textContent = file?.name ?? "Drop a .pt2 file here, or choose one";
  name.placeholder = file?.name.replace(/\.[^.]*$/, "") ?? "The file's name";
  showTrouble("");
}

program.onchange = showChoice;
addEventListener("pageshow", showChoice);
// Anywhere on the page, since a near miss would make the browser open the file instead.
document.ondragover = (event) => {
  event.preventDefault();
  zone.classList.add("over");
};
document.ondragleave = () => zone.classList.remove("over");
document.ondrop = (event) => {
  zone.classList.remove("over");
  const { files } = event.dataTransfer;
  if (event.target === inputs || !files.length) return;
  event.preventDefault();
  if (files.length > 1) return showTrouble("Drop one file at a time.");
  program.files = files;
  showChoice();
};

// Correcting an option should not send gigabytes again.
const uploaded = new WeakMap();

async function send(collection, file, signal) {
  if (file.size > form.dataset.largest) {
    throw new Error(`${file.name} is past this service's upload limit of ${form.dataset.limit}.`);
  }
  const onProgress = (share) => {
    bar.value = share;
    status.textContent = share < 1 ? `Uploading: ${Math.floor(100 * share)}%` : "Checking the file";
  };
  if (!uploaded.has(file)) {
    const path = `/v1/${collection}?${new URLSearchParams({ name: file.name })}`;
    uploaded.set(file, (await call("POST", path, file, { onProgress, signal })).id);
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
    await startJob({
      options: options(),
      model_name: name.value.trim() || null,
      tags: commaList(tags.value),
      program_id: await send("programs", program.files[0], controller.signal),
      inputs_id: inputs.files[0] && (await send("inputs", inputs.files[0], controller.signal)),
    });
  } catch (error) {
    showTrouble(error.message);
  }
  setBusy(false);
};

import { call, pause, showTrouble, startJob } from "./api.js";

const address = `/v1/jobs/${document.getElementById("job").dataset.id}`;

function onClick(id, action) {
  document.getElementById(id)?.addEventListener("click", async ({ target }) => {
    target.disabled = true;
    await action(target).catch((error) => showTrouble(error.message));
    target.disabled = false;
  });
}

onClick("cancel", () => call("POST", `${address}/cancel`));
onClick("again", (button) => startJob(JSON.parse(button.dataset.request)));

function setText(element, text) {
  // Setting the same text would drop a selection, and screen readers would say it again.
  if (element.textContent !== text) element.textContent = text;
}

async function follow(panel) {
  const [pill, log] = ["#status .pill", "#log pre"].map((name) => document.querySelector(name));
  let interrupted = false;
  for (;;) {
    try {
      const job = await call("GET", `${address}?wait=1`);
      if (job.finished_at) return location.reload();
      setText(panel.querySelector("h2"), job.waiting_for ?? job.stage);
      panel.querySelector("progress").value = job.progress;
      setText(pill, job.status);
      pill.className = `pill ${job.status === "running" ? "busy" : "warn"}`;
      const atEnd = log.scrollTop + log.clientHeight >= log.scrollHeight - 4;
      setText(log, (await call("GET", `${address}/log`)) || "Nothing yet.");
      if (atEnd) log.scrollTop = log.scrollHeight;
      if (interrupted) showTrouble("");
      interrupted = false;
    } catch (error) {
      if ([401, 404].includes(error.status)) return location.reload();
      showTrouble(`${error.message} Trying again.`);
      interrupted = true;
      await pause(2);
    }
  }
}

const running = document.getElementById("running");
if (running) follow(running);

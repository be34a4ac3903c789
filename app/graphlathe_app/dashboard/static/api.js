// Calls to the REST API, which knows this browser by its session cookie.

// The service may live under a proxy's sub-path, and this file lies one folder into it.
export const address = (path) => new URL(`..${path}`, import.meta.url).href;

export function showTrouble(message) {
  const notice = document.getElementById("trouble");
  notice.textContent = message;
  notice.hidden = !message;
}

// XMLHttpRequest, because `fetch` does not report an upload's progress.
export function call(method, path, body, { onProgress, signal, key } = {}) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open(method, path.startsWith("/") ? address(path) : path);
    if (key) request.setRequestHeader("Idempotency-Key", key);
    if (body) {
      const isFile = body instanceof Blob;
      request.setRequestHeader("Content-Type", `application/${isFile ? "octet-stream" : "json"}`);
      if (!isFile) body = JSON.stringify(body);
    }
    request.upload.onprogress = ({ loaded, total }) => onProgress?.(loaded / total);
    signal?.addEventListener("abort", () => request.abort());
    request.onabort = () => reject(new Error("The upload was cancelled."));
    request.onerror = () => reject(new Error("The service cannot be reached."));
    request.onload = () => {
      const { status, responseText } = request;
      const isJson = responseText && request.getResponseHeader("Content-Type")?.includes("json");
      const answer = isJson ? JSON.parse(responseText) : responseText;
      if (status < 300) return resolve(answer);
      const message = answer.error?.message ?? `The service answered with HTTP ${status}.`;
      reject(Object.assign(new Error(message), { status }));
    };
    request.send(body);
  });
}

// However often one view of a page sends a request, it makes one job.
const keys = new Map();
addEventListener("pagehide", () => keys.clear());

export async function startJob(request) {
  const text = JSON.stringify(request);
  if (!keys.has(text)) keys.set(text, crypto.getRandomValues(new Uint32Array(4)).join("-"));
  const job = await call("POST", "/v1/jobs", request, { key: keys.get(text) });
  location.assign(address(`/jobs/${job.id}`));
}

export const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, 1000 * seconds));

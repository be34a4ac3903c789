// Calls to the REST API, which knows this browser by its session cookie.

export function showTrouble(message) {
  const notice = document.getElementById("trouble");
  notice.textContent = message;
  notice.hidden = !message;
}

// XMLHttpRequest, because `fetch` does not report an upload's progress.
export function call(method, path, body, { onProgress, signal } = {}) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open(method, path);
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

export async function startJob(request) {
  const job = await call("POST", "/v1/jobs", request);
  location.assign(`/jobs/${job.id}`);
}

export const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, 1000 * seconds));

// The HTTP client.

/** An error response and its `problems`. `status` is 0 if the server is unreachable. */
export class ApiError extends Error {
  constructor(status, { error, problems = [{ message: error }] }) {
    super(error);
    Object.assign(this, { status, problems });
  }
}

/** GET `path`, or POST `body` to it. Return the parsed JSON, or `{ blob, location }` for other content types. */
export async function sendRequest(path, body, signal) {
  const postOptions = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  let response, result;
  try {
    response = await fetch(path, { signal, ...(body && postOptions) });
    const isJson = response.headers.get("Content-Type") === "application/json";
    result = isJson
      ? await response.json()
      : { blob: await response.blob(), location: response.headers.get("Content-Location") };
  } catch {
    signal?.throwIfAborted();
    throw new ApiError(0, { error: "The server did not respond. Restart it to continue in this tab." });
  }
  signal?.throwIfAborted();
  if (!response.ok) throw new ApiError(response.status, { error: response.statusText, ...result });
  return result;
}

// Requests to the dashboard's server.
import { showLoginForm } from "./login.js";

export class HttpError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

// True if the server has rejected the request itself. Any other failure, such as a proxy's, may be temporary.
export const isClientError = (error) => [400, 413].includes(error.status);

export async function fetchOrThrow(url, options) {
  const response = await fetch(url, options);
  if (response.status === 401) showLoginForm("The token has changed, or the login has expired. Your edits are kept.");
  if (!response.ok) throw new HttpError(response.status, await response.text());
  return response;
}

export const fetchJson = async (url, options) => (await fetchOrThrow(url, options)).json();

export const postJson = (url, body, signal) =>
  fetchJson(url, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body), signal });

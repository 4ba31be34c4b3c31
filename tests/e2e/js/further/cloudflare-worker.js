// The bridge, before a container that keeps files, and answers a command with the line that its shell would get.
import { bridge } from "@cloudflare/sandbox/bridge";

const files = new Map();

function exec(line, options) {
  const result = { exitCode: 0, success: true, stdout: line, stderr: "" };
  options?.onOutput?.("stdout", line);
  options?.onComplete?.(result);
  return result;
}

function readFileStream(path) {
  const data = files.get(path);
  if (data === undefined) throw Object.assign(new Error(`no file ${path}`), { code: "FILE_NOT_FOUND" });
  const events = [{ type: "metadata", isBinary: true, encoding: "base64" }, { type: "chunk", data }, { type: "complete" }];
  return new Response(events.map((event) => `data: ${JSON.stringify(event)}\n\n`).join("")).body;
}

const container = {
  configure: async () => {},
  destroy: async () => {},
  exec: async (line, options) => exec(line, options),
  execWithSessionToken: async (line, _, options) => exec(line, options),
  readFileStream: async (path) => readFileStream(path),
  writeFile: async (path, base64) => files.set(path, base64),
};
const pool = { configure: async () => {}, getContainer: async (id) => id, lookupContainer: async (id) => id };
const namespace = (object) => ({ idFromName: (name) => name, get: () => object });
const worker = bridge({});

export default {
  fetch: (request, env, context) =>
    worker.fetch(request, { ...env, Sandbox: namespace(container), WarmPool: namespace(pool) }, context),
};

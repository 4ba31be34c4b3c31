// Serves Cloudflare's real bridge in workerd, on the port and with the key that are given. Only its containers are stand-ins.
import { readFileSync } from "node:fs";
import { dirname, relative } from "node:path";
import { fileURLToPath, pathToFileURL } from "node:url";
import { Miniflare } from "miniflare";

const modules = new Map();

// workerd knows no packages, so each import becomes a relative path.
function load(path) {
  if (modules.has(path)) return;
  modules.set(path, { type: "ESModule", path });
  const imports = /^((?:import|export)\b[^"';]*?(?:\bfrom)? ?)["']([^"':]+)["'](?=;)/gm;
  modules.get(path).contents = readFileSync(path, "utf8").replace(imports, (whole, start, name) => {
    if (!/(import|from) ?$/.test(start)) return whole;
    const file = name.startsWith(".") && !name.endsWith(".js") ? `${name}.js` : name;
    const target = fileURLToPath(name.startsWith(".") ? new URL(file, pathToFileURL(path)) : import.meta.resolve(name));
    load(target);
    return `${start}"./${relative(dirname(path), target)}"`;
  });
}

load(fileURLToPath(new URL("cloudflare-worker.js", import.meta.url)));
const [port, key] = process.argv.slice(2);
const server = new Miniflare({
  modules: [...modules.values()],
  modulesRoot: "/",
  compatibilityDate: "2026-07-01",
  compatibilityFlags: ["nodejs_compat"],
  bindings: { SANDBOX_API_KEY: key, Sandbox: "replaced", WarmPool: "replaced" },
  host: "127.0.0.1",
  port: Number(port),
  cf: false,
});
console.log(String(await server.ready));
process.stdin.resume().on("end", () => server.dispose());

import { Sandbox } from "@vercel/sandbox";
import { serve } from "./serve.js";

const { SANDGATE_URL, SANDGATE_TOKEN } = process.env;
const gateway = {
  token: SANDGATE_TOKEN,
  teamId: "any",
  projectId: "any",
  fetch: (url, init) => fetch(String(url).replace("https://api.vercel.com", `${SANDGATE_URL}/providers/vercel`), init),
};
const boxes = new Map();
const keep = (box) => boxes.set(box.name, box) && box.name;
const get = async (name) => boxes.get(name) ?? (await Sandbox.get({ ...gateway, name }));
let shell;

await serve({
  create: async (options) => keep(await Sandbox.create({ ...gateway, ...options })),
  getOrCreate: async (name) => keep(await Sandbox.getOrCreate({ ...gateway, name })),
  fork: async (sourceSandbox) => keep(await Sandbox.fork({ ...gateway, sourceSandbox })),
  async run(name, line) {
    const done = await (await get(name)).runCommand("sh", ["-c", line]);
    return [done.exitCode, await done.output("both")];
  },
  async write(name, files) {
    await (await get(name)).writeFiles(Object.entries(files).map(([path, content]) => ({ path, content })));
  },
  read: async (name, path) => String(await (await get(name)).readFileToBuffer({ path })),
  list: async () => (await Sandbox.list(gateway)).sandboxes.map((box) => box.name),
  delete: async (name) => (await get(name)).delete(),
  routes: async (name) => (await get(name)).routes.map((route) => route.url),
  snapshot: async (name) => (await (await get(name)).snapshot()).snapshotId,
  update: async (name, changes) => (await get(name)).update(changes),
  interactive: async (name) => (await get(name)).openInteractive(),
  async shell(name) {
    shell = await (await get(name)).runCommand({ cmd: "bash", stdin: true, detached: true });
  },
  type: (text) => shell.writeStdin(text),
  wait: async () => (await shell.wait()).exitCode,
});

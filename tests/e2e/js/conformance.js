// A few of test_conformance.py's steps, in the JavaScript SDK of the provider that PROVIDER names.
const drivers = {
  async e2b() {
    const box = await (await import("e2b")).Sandbox.create();
    const exited = (error) => (error.exitCode === undefined ? Promise.reject(error) : error);
    return {
      run: async (line) => (await box.commands.run(line).catch(exited)).exitCode,
      write: (path, text) => box.files.write(path, text),
      read: (path) => box.files.read(path),
      end: () => box.kill(),
    };
  },
  async daytona() {
    const box = await new (await import("@daytona/sdk")).Daytona().create();
    return {
      run: async (line) => (await box.process.executeCommand(line)).exitCode,
      write: (path, text) => box.fs.uploadFile(Buffer.from(text), path),
      read: async (path) => (await box.fs.downloadFile(path)).toString(),
      end: () => box.delete(),
    };
  },
  async modal() {
    const modal = new (await import("modal")).ModalClient();
    const app = await modal.apps.fromName("tests", { createIfMissing: true });
    const box = await modal.sandboxes.create(app, modal.images.fromRegistry("python:3.12"));
    return {
      run: async (line) => (await box.exec(["bash", "-c", line])).wait(),
      write: (path, text) => box.filesystem.writeText(text, path),
      read: (path) => box.filesystem.readText(path),
      end: () => box.terminate(),
    };
  },
};

const box = await drivers[process.env.PROVIDER]();
const refusal = (attempt) => attempt.then(() => "allowed", (error) => `${error} ${error.cause ?? ""}`);
const exitCode = await box.run("echo out; exit 3");
const refusals = [await refusal(box.run("true && blocked"))];
await box.write("/tmp/note", "text");
const read = await box.read("/tmp/note");
// Far more than a socket holds, so that the refusal comes while the SDK is still sending.
const upload = process.env.PROVIDER === "modal" ? "text" : "text".repeat(4 << 20);
refusals.push(await refusal(box.write("/tmp/vault", upload)));
await box.end();
console.log(JSON.stringify({ exitCode, read, refusals }));
process.exit(0);

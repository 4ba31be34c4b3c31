import { get, list } from "../api.js";
import { badge, card, fill, h, heading, table, time } from "../dom.js";

const version = (text) => h("span.mono", { title: text }, text.slice(0, 12));

export default function policies({ watch }) {
  const [replicas, releases, files] = [card(""), h("div"), card("")];
  watch(3, () => get("/v1/policies/status"), (status) => fill(replicas, replicaTable(status)));
  watch(10, () => list("/v1/policies/releases", {}, 10), (found) => fill(releases, found.length > 0 && card("Latest releases", releaseTable(found))));
  watch(10, () => get("/v1/policies"), (set) => {
    const file = ({ name, text }) => h("details", h("summary", name), h("pre", text));
    fill(files, h("h2", "In force on this replica", version(set.version)), set.files.map(file));
  });
  return [heading("Policies", "Which version each replica decides by."), h(".stack", replicas, releases, files)];
}

function replicaTable({ in_step: inStep, replicas }) {
  const columns = {
    Replica: (replica) => replica.name,
    Version: (replica) => version(replica.version),
    From: (replica) => (replica.release ? `release ${replica.release}` : "its own files"),
    "Last reload": (replica) => (replica.problem ? h("pre.problem", replica.problem) : "loaded"),
  };
  return [h("h2", "Replicas", badge(inStep ? "in step" : "not in step")), table(columns, replicas)];
}

function releaseTable(releases) {
  const columns = {
    Release: (release) => release.number,
    Version: (release) => version(release.version),
    When: (release) => time(release.time),
    By: (release) => release.person,
    Why: (release) => [release.restores && `Back to ${release.restores}. `, release.reason],
  };
  return table(columns, releases);
}

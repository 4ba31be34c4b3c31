// Where `sandgate login` sends a person to confirm it.

import { post } from "../api.js";
import { card, fill, form, h, heading } from "../dom.js";
import { person } from "../session.js";

export default function terminal({ values: { session = "" } }) {
  async function confirm() {
    await post("/auth/terminals", { session });
    fill(body, h("p", { role: "status" }, "The terminal is signed in. You can close this page."));
  }
  const warning = h("p", "Go on only if you have just run ", h("code", "sandgate login"), " yourself, and it shows this code. Whoever sent you this link would act as you.");
  const body = card("", form("form.stack", confirm, warning, h("pre", session.slice(0, 8)), h(".tools", h("button.primary", `Sign it in as ${person().name}`))));
  return [heading("Sign in a terminal", "It gets your role, until this session expires."), body];
}

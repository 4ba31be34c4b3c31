// A certified OpenID provider with its defaults, so claims are only at UserInfo. Whoever is named in the form is signed in.
import { text } from "node:stream/consumers";
import Provider from "oidc-provider";

const { port, callback, secret, people } = JSON.parse(process.env.SETTINGS);
const provider = new Provider(`http://127.0.0.1:${port}`, {
  clients: [{ client_id: "sandgate", client_secret: secret, redirect_uris: [callback] }],
  clientAuthMethods: ["client_secret_basic"],
  claims: { openid: ["sub"], email: ["email", "email_verified"], profile: ["realm_access"] },
  cookies: { keys: ["for the tests"] },
  features: { devInteractions: { enabled: false } },
  findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ sub, ...people[sub] }) }),
});

// Its own pages load a font from the internet.
provider.use(async (context, next) => {
  if (!context.path.startsWith("/interaction/")) return next();
  if (context.method === "GET") return (context.body = '<form method="post"><input name="login"><button>Continue</button></form>');
  const accountId = new URLSearchParams(await text(context.req)).get("login");
  const grant = new provider.Grant({ accountId, clientId: "sandgate" });
  grant.addOIDCScope("openid email profile");
  const refusal = { error: "access_denied", error_description: "not assigned to this app" };
  const result = people[accountId] ? { login: { accountId }, consent: { grantId: await grant.save() } } : refusal;
  context.redirect(await provider.interactionResult(context.req, context.res, result));
});
provider.listen(port, "127.0.0.1", () => console.log("ready"));

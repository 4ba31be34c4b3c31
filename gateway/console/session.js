// Who is signed in, and what their role lets them do. The gateway checks again: this only decides what to offer.

import { get } from "./api.js";

let me = null;

export const person = () => me;
export const identify = async () => (me = await get("/v1/me"));
export const forget = () => (me = null);

/** To some agent at least. */
export const may = (action) => me.actions.includes(action);
/** To every agent, and to the gateway itself. */
export const mayEverywhere = (action) => me.everywhere.includes(action);


// The dialog in which every change is confirmed.

const at = (o) => (o.id ? ` at ${o.conns}` : "");
const limitTo = (o) => duration(o.limit_seconds);
const override = (name, effect, more) => ({ name, effect, route: "overrides", ...more });

// changes says, for each kind of button, what the dialog reads and where it posts.
const changes = {
  resize: override((o) => `Resize the pool${o.id ? ` to ${o.conns}` : ""}`, "Extra connections close as they are released. A size that the database cannot give is refused."),
  cap_class: override((o) => `Cap ${o.target}${at(o)}`, "The class holds at most this many connections; the rest of its work waits."),
  pause_class: override((o) => `Pause ${o.target}`, "Its work waits for as long as each caller can. What is running goes on."),
  cap_operation: override((o) => `Cap ${o.target}${at(o)}`, "The operation holds at most this many connections; its other calls wait."),
  block_operation: override((o) => `Block ${o.target}`, "Every call is refused at once. What is running goes on."),
  limit: override((o) => `Limit ${o.target}`, "It replaces the limit of the operation's class. A statement that runs past it is stopped."),
  limit_wait: { name: (o) => `Limit the wait of ${o.target} to ${limitTo(o)}` },
  limit_statement: { name: (o) => `Limit the statements of ${o.target} to ${limitTo(o)}` },
  freeze_retries: override(() => "Freeze retries", "Requests marked as repeats are refused, and transactions get no second attempt."),
  force_breaker: override((o) => `Force the breaker ${o.target ?? ""}`, "Open refuses all new work except the admin class. Closed never refuses.", { choices: ["open", "closed"] }),
  set_mode: override((o) => `Set the mode${o.target ? ` to ${o.target}` : ""}`, "In observe and off the gate queues like a plain pool, and pauses and blocks do nothing.", { choices: ["enforce", "observe", "off"] }),
  drain: override(() => "Drain", "All new work is refused except the admin class. Requests that have started go on."),
  cancel: {
    name: (c) => `Cancel what ${c.target} is running`, route: "operations/cancel", body: (c) => ({ operation: c.target }),
    effect: "Its statements are stopped and its open transactions roll back. A statement outside a transaction may still have taken effect. New calls run as usual, unless you block it.",
    done: (reply) => `Cancelled ${reply.cancelled || "no"} call${reply.cancelled === 1 ? "" : "s"}`,
  },
  clear: { name: (c) => `End “${c.name}”`, effect: "The override ends now.", route: "overrides/clear", body: (c) => c.ids.map((id) => ({ id })) },
  phase: { name: (c) => `Enter phase ${c.target}`, effect: "Its settings apply now, and the pool is warmed.", route: "phase", body: (c) => ({ phase: c.target }) },
  end_phase: { name: (c) => `End “${c.name}”`, effect: "The usual settings return now.", route: "phase", body: () => ({ phase: "normal" }) },
  end_trial: { name: (c) => `End “${c.name}”`, effect: "The version before it returns now.", route: "config/end-trial", body: () => ({}) },
  rollback: { name: (c) => `Roll back to ${c.target}`, effect: "It holds until the file changes or the process restarts.", route: "config/rollback", body: (c) => ({ version: c.target }) },
};

const dialog = $("#change"), form = $("#change form"), fields = form.elements;
let asking = null; // the change that the dialog is about

function openDialog(change) {
  const kind = changes[change.kind], s = state.status, isOverride = kind.route === "overrides";
  // The change stays with the pool that was on show when its button was pressed.
  asking = { ...change, pool: s.pool };
  // Only the name is carried over from the last change.
  const owner = fields.owner.value || recall("localStorage", "poolgate owner");
  form.reset();
  const limits = change.kind === "limit", oneOfMany = s.pools.length > 1;
  const wanted = { target: kind.choices, conns: change.conns, limited: limits, limit: limits, for: isOverride, owner: !s.user, publish: isOverride && s.fleet };
  for (const [name, on] of Object.entries(wanted)) fields[name].disabled = $(`[data-field=${name}]`).hidden = !on;
  show(fields.target, kind.choices?.map((choice) => h("option", choice)));
  fields.conns.value = change.conns ?? "";
  fields.owner.value = owner;
  $("#present").textContent = `The pool's size is now ${s.max_conns}.`;
  $("#change-title").textContent = kind.name(change);
  $("#change-effect").textContent = kind.effect + (!oneOfMany ? "" : /^(overrides|operations)/.test(kind.route) ? ` This is for the pool ${s.pool}.` : " This is for every pool.");
  $("#change .error").textContent = "";
  $("#confirm").disabled = false;
  nameScope();
  dialog.showModal();
  (change.conns ? fields.conns : limits ? fields.limit : fields.reason).select();
}

function nameScope() {
  $("#confirm").textContent = fields.publish.checked || asking.published ? "Apply to the fleet" : "Apply to this instance";
}

async function submitChange(event) {
  event.preventDefault();
  const change = asking, kind = changes[change.kind];
  const body = kind.body?.(change) ?? {
    kind: change.kind, target: kind.choices ? fields.target.value : change.target, conns: change.conns && +fields.conns.value,
    for_seconds: +fields.for.value, publish: fields.publish.checked,
    ...(change.kind === "limit" && { kind: fields.limited.value, limit_seconds: fields.limit.value / 1000 }),
  };
  const by = { owner: fields.owner.value, reason: fields.reason.value };
  $("#confirm").disabled = true;
  let problem = "";
  try {
    let reply;
    for (const one of [body].flat()) reply = await call(change.pool, kind.route, { ...one, ...by });
    remember("localStorage", "poolgate owner", by.owner);
    toast(`${kind.done?.(reply) ?? "Done"} on ${reply.instance}${reply.warning ? `, but ${reply.warning}` : ""}.`);
    setFrozen(false);
  } catch (error) {
    problem = error.status ? error.message : `No answer (${error.message}). The change may have been made.`;
  }
  // By now the dialog may have been closed, or be about something else.
  if (asking !== change || !dialog.open) return problem && toast(`${kind.name(change)}: ${problem}`);
  $("#change .error").textContent = problem;
  $("#confirm").disabled = false;
  if (!problem) dialog.close();
}

$("#cancel").addEventListener("click", () => dialog.close());
form.addEventListener("submit", submitChange);
fields.publish.addEventListener("change", nameScope);


const refreshEvery = 1000, answerWithin = 4000, changeWithin = 15000, pointsKept = 300, shortestSpan = 10000;
const api = `${location.pathname.replace(/^\/+/, "/").replace(/\/*$/, "")}/api/v1/`;

const state = { pool: new URLSearchParams(location.search).get("pool"), levels: {}, status: null, points: [], span: 60000, pointer: null, expanded: new Set(), frozen: false, change: null, asked: 0 };

// A token in the fragment never reaches a server's log. It is taken out of the
// address bar so that it is not passed on with a link.
function takeTokenFromAddress() {
  if (!location.hash.startsWith("#token=")) return;
  sessionStorage.setItem(api, decodeURIComponent(location.hash.slice("#token=".length)));
  history.replaceState(null, "", location.pathname + location.search);
}

async function call(pool, route, body) {
  const token = sessionStorage.getItem(api);
  const response = await fetch(api + (pool ? `pools/${encodeURIComponent(pool)}/` : "") + route, {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) },
    body: body && JSON.stringify(body),
    signal: AbortSignal.timeout(body ? changeWithin : answerWithin),
  });
  const reply = await response.json().catch(() => null);
  if (response.ok && reply) return reply;
  throw Object.assign(new Error(reply?.error ?? `the answer was ${response.status}`), { status: response.status });
}

function draw(which = sections) {
  const s = state.status;
  if (!s) return;
  const end = state.points.at(-1)?.at ?? Date.parse(s.now), known = end - (state.points[0]?.at ?? end);
  // A young process fills the charts with the history that it has.
  const span = Math.min(state.span, Math.max(known, shortestSpan)), within = (time) => time >= end - span && time <= end;
  const points = state.points.filter((p) => within(p.at)), pointed = end - (1 - state.pointer) * span;
  const view = {
    end, points, span, zoom: state.span, expanded: state.expanded, levels: state.levels,
    marks: s.config.events.map((e) => Date.parse(e.time)).filter(within),
    cursor: state.pointer === null ? null : points.find((p) => Math.abs(p.at - pointed) <= refreshEvery / 2),
  };
  for (const section of which) section(s, view);
}

async function refresh() {
  const asked = ++state.asked;
  try {
    const s = await call(state.pool, "status");
    // Behind a load balancer, or after a restart, the history is another's.
    const kept = s.started === state.status?.started && s.pool === state.status.pool ? state.points : [];
    const [fresh, ...others] = await Promise.all([
      call(state.pool, `history?after=${encodeURIComponent(kept.at(-1)?.time ?? "")}`),
      ...s.pools.filter((name) => name !== s.pool).map((name) => call(name, "status"))]);
    if (asked !== state.asked) return;
    state.levels = Object.fromEntries([s, ...others].map((one) => [one.pool, one.bottleneck.level]));
    state.points = [...kept, ...fresh.map((p) => ({ ...p, at: Date.parse(p.time) }))].slice(-pointsKept);
    state.status = s;
    showPanel("main");
    showOffline("");
    draw();
  } catch (error) {
    if (asked !== state.asked) return;
    if (error.status === 401) return askForToken();
    if (error.status === 400 && state.pool) {
      toast(error.message);
      return choosePool(null);
    }
    showOffline(`No answer from the instance (${error.message}).${state.status ? ` This is how it was at ${clock(state.status.now)}.` : ""}`);
  }
}

function choosePool(name) {
  state.pool = name;
  history.replaceState(null, "", location.pathname + (name ? `?pool=${encodeURIComponent(name)}` : ""));
  setFrozen(false);
}

function showPanel(name) {
  $("main").hidden = $("#freeze").hidden = name !== "main";
  $("#signin").hidden = name !== "signin";
}

function showOffline(message) {
  $("#offline").textContent = message;
  $("#offline").hidden = !message;
  document.body.classList.toggle("stale", !!message);
  $("#freeze").textContent = message ? "Offline" : state.frozen ? "Held" : "Live";
}

function askForToken() {
  $("#signin .error").textContent = sessionStorage.getItem(api) ? "That token was not accepted." : "";
  sessionStorage.removeItem(api);
  showOffline("");
  showPanel("signin");
  $("#signin input").focus();
}

const at = (o) => (o.id ? ` at ${o.conns}` : "");
const limitTo = (o) => duration(o.limit_seconds);
const override = (name, effect, more) => ({ name, effect, route: "overrides", ...more });

// changes says, for each kind of button, what the dialog reads and where it posts.
const changes = {
  resize: override((o) => `Resize the pool${o.id ? ` to ${o.conns}` : ""}`, "Extra connections close as they are released. Grow it only if the database has room."),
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
  clear: { name: (c) => `End “${c.name}”`, effect: "The override ends now.", route: "overrides/clear", body: (c) => ({ id: c.id }) },
  phase: { name: (c) => `Enter phase ${c.target}`, effect: "Its settings apply now, and the pool is warmed.", route: "phase", body: (c) => ({ phase: c.target }) },
  end_phase: { name: (c) => `End “${c.name}”`, effect: "The usual settings return now.", route: "phase", body: () => ({ phase: "normal" }) },
  end_trial: { name: (c) => `End “${c.name}”`, effect: "The version before it returns now.", route: "config/end-trial", body: () => ({}) },
  rollback: { name: (c) => `Roll back to ${c.target}`, effect: "It holds until the file changes or the process restarts.", route: "config/rollback", body: (c) => ({ version: c.target }) },
};

const dialog = $("#change"), form = $("#change form"), fields = form.elements;

function openDialog(change) {
  const kind = changes[change.kind], s = state.status, isOverride = kind.route === "overrides";
  // The change stays with the pool that was on show when its button was pressed.
  state.change = { ...change, pool: s.pool };
  const limits = change.kind === "limit", oneOfMany = s.pools.length > 1;
  const wanted = { target: kind.choices, conns: change.conns, limited: limits, limit: limits, for: isOverride, owner: !s.user, publish: isOverride && s.fleet };
  for (const [name, on] of Object.entries(wanted)) fields[name].disabled = $(`[data-field=${name}]`).hidden = !on;
  show(fields.target, kind.choices?.map((choice) => h("option", choice)));
  fields.conns.value = change.conns ?? "";
  fields.owner.value ||= localStorage.getItem("poolgate owner") ?? "";
  fields.publish.checked = false;
  $("#change-title").textContent = kind.name(change);
  $("#change-effect").textContent = kind.effect + (!oneOfMany ? "" : kind.route.startsWith("overrides") ? ` This is for the pool ${s.pool}.` : " This is for every pool.");
  $("#change .error").textContent = "";
  nameScope();
  dialog.showModal();
  (change.conns ? fields.conns : limits ? fields.limit : fields.reason).select();
}

function nameScope() {
  $("#confirm").textContent = fields.publish.checked || state.change.published ? "Apply to the fleet" : "Apply to this instance";
}

async function submitChange(event) {
  event.preventDefault();
  const change = state.change, kind = changes[change.kind];
  const body = kind.body?.(change) ?? {
    kind: change.kind, target: kind.choices ? fields.target.value : change.target, conns: change.conns && +fields.conns.value,
    for_seconds: +fields.for.value, publish: fields.publish.checked,
    ...(change.kind === "limit" && { kind: fields.limited.value, limit_seconds: fields.limit.value / 1000 }),
  };
  $("#confirm").disabled = true;
  try {
    const reply = await call(change.pool, kind.route, { ...body, owner: fields.owner.value, reason: fields.reason.value });
    localStorage.setItem("poolgate owner", fields.owner.value);
    dialog.close();
    toast(`Done on ${reply.instance}${reply.warning ? `, but ${reply.warning}` : "."}`);
    setFrozen(false);
  } catch (error) {
    $("#change .error").textContent = error.status ? error.message : `No answer (${error.message}). The change may have been made.`;
  } finally {
    $("#confirm").disabled = false;
  }
}

let toastTimer;
function toast(message) {
  Object.assign($("#toast"), { textContent: message, hidden: false });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => ($("#toast").hidden = true), 6000);
}

function setFrozen(frozen) {
  state.frozen = frozen;
  state.asked++;
  $("#freeze").setAttribute("aria-pressed", frozen);
  showOffline("");
  if (!frozen) refresh();
}

$("main").addEventListener("click", ({ target: { dataset: d } }) => {
  if (d.change) return openDialog(JSON.parse(d.change));
  if (d.pool) return choosePool(d.pool);
  if (d.expand && !state.expanded.delete(d.expand)) state.expanded.add(d.expand);
  if ("zoom" in d) state.span = state.span === 60000 ? 300000 : 60000;
  draw();
});
for (const type of ["pointermove", "pointerleave"]) {
  $(".charts").addEventListener(type, (event) => {
    const svg = type === "pointermove" && event.target.closest(".chart");
    state.pointer = svg ? shareAt(svg, event) : null;
    draw(charts);
  });
}
$("#signin").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem(api, $("#signin input").value.trim());
  event.target.reset();
  refresh();
});
$("#freeze").addEventListener("click", () => setFrozen(!state.frozen));
$("#cancel").addEventListener("click", () => dialog.close());
form.addEventListener("submit", submitChange);
fields.publish.addEventListener("change", nameScope);
addEventListener("resize", () => draw(charts));
addEventListener("hashchange", () => {
  takeTokenFromAddress();
  refresh();
});

takeTokenFromAddress();
for (;;) {
  if (!state.frozen && $("#signin").hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, refreshEvery));
}

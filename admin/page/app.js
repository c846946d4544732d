
const refreshEvery = 1000, pointsKept = 300, shortestSpan = 10000;

const state = {
  pool: new URLSearchParams(location.search).get("pool"), levels: {}, status: null, points: [], span: 60000, pointer: null, expanded: new Set(),
  frozen: false, asked: 0,
  silence: "", // why the latest refresh failed; only an answer clears it
};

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
    cursor: state.pointer === null ? null : points.toSorted((a, b) => Math.abs(a.at - pointed) - Math.abs(b.at - pointed))[0],
  };
  for (const section of which) section(s, view);
}

// refresh goes on asking while the view is held, so that the loss of the instance still shows.
async function refresh() {
  const asked = ++state.asked;
  try {
    const s = await call(state.pool, "status");
    const news = !state.frozen && await newsOf(s);
    if (asked !== state.asked) return;
    Object.assign(state, news, { silence: "" });
    settleToken(true);
    showPanel("main");
  } catch (error) {
    if (asked !== state.asked) return;
    if (error.status === 400 && state.pool) {
      toast(error.message);
      return choosePool(null);
    }
    // A proxy has its own ways to turn a token down, such as for its length.
    if (error.status === 401 || !access.proven && error.status >= 400 && error.status < 500) return askForToken();
    state.silence = error.message;
    if (!access.proven) showPanel("signin");
  }
  showLink();
  if (!state.frozen) draw();
}

async function newsOf(status) {
  // Behind a load balancer, or after a restart, the history is another's.
  const kept = status.started === state.status?.started && status.pool === state.status.pool ? state.points : [];
  const [fresh, ...others] = await Promise.all([
    call(state.pool, `history?after=${encodeURIComponent(kept.at(-1)?.time ?? "")}`),
    ...status.pools.filter((name) => name !== status.pool).map((name) => call(name, "status"))]);
  return {
    status, levels: Object.fromEntries([status, ...others].map((one) => [one.pool, one.bottleneck.level])),
    points: [...kept, ...fresh.map((p) => ({ ...p, at: Date.parse(p.time) }))].slice(-pointsKept),
  };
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

// showLink says whether what is on show is live.
function showLink() {
  const { silence, frozen, status } = state, then = status && clock(status.now);
  show($("#offline"), silence && `No answer from the instance (${silence}).${then ? ` This is how it was at ${then}.` : ""}`);
  $("#offline").hidden = !silence;
  document.body.classList.toggle("stale", !!silence);
  show($("#freeze"), silence ? "Offline" : frozen ? `Held at ${then}` : "Live");
  $("#freeze").title = silence ? "Try again now" : frozen ? "Refresh again" : "Stop refreshing, to read or copy";
  $("#freeze").setAttribute("aria-pressed", frozen);
}

function askForToken() {
  $("#signin .error").textContent = access.token ? "That token was not accepted." : "";
  settleToken(false);
  Object.assign(state, { silence: "", frozen: false });
  showLink();
  showPanel("signin");
  dialog.close();
  $("#signin input").focus();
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
  showLink();
  if (!frozen) refresh();
}

$("main").addEventListener("click", ({ target: { dataset: d } }) => {
  if (d.change) return openDialog(JSON.parse(d.change));
  if (d.pool) return choosePool(d.pool);
  if (d.expand && !state.expanded.delete(d.expand)) state.expanded.add(d.expand);
  if ("zoom" in d) state.span = state.span === 60000 ? 300000 : 60000;
  draw();
});
// A finger leaves as soon as it has tapped, so its reading stays until it touches something else.
for (const type of ["pointerdown", "pointermove", "pointerleave"]) {
  document.documentElement.addEventListener(type, (event) => {
    if (type === "pointerleave" && event.pointerType !== "mouse") return;
    const svg = event.target.closest(".chart"), pointer = svg ? shareAt(svg, event) : null;
    if (pointer === state.pointer) return;
    state.pointer = pointer;
    draw(charts);
  });
}
$("#signin").addEventListener("submit", (event) => {
  event.preventDefault();
  offerToken($("#signin input").value);
  $("#signin .error").textContent = "";
  event.target.reset();
  refresh();
});
$("#freeze").addEventListener("click", () => (state.silence ? refresh() : setFrozen(!state.frozen)));
addEventListener("resize", () => draw(charts));
addEventListener("hashchange", () => {
  takeTokenFromAddress();
  refresh();
});

takeTokenFromAddress();
for (;;) {
  if (!access.denied) await refresh();
  await new Promise((resolve) => setTimeout(resolve, refreshEvery));
}

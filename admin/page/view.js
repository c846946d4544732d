
// Each function here draws one section from s, the reply to GET status.

const classColors = { admin: "pink", critical: "violet", default: "blue", monitor: "dim", batch: "orange" };
const classColor = (name) => (Object.hasOwn(classColors, name) ? classColors[name] : "teal");
const byCount = (counts) => Object.entries(counts).sort((a, b) => b[1] - a[1]);
const secondsUntil = (s, time) => (Date.parse(time) - Date.parse(s.now)) / 1000;

const chip = (text, color = "dim") => h("span.chip", tone(color), text);
const title = (text, note, ...side) => h("div.title", h("h2", text, note && h("small", note)), ...side);
const figure = (value, label, bad) => h("div", h(bad ? "b.bad" : "b", value), h("small", label));
const key = (color, label, value, thin) => h(`span.dot.${thin ? "thin" : ""}`, tone(color), `${label} `, h("b", value));
const bar = (part, color) => h("span.bar", h("i", { style: `--tone: var(--${color}); --part: ${(100 * Math.min(1, part)).toFixed(1)}%` }));

// action is a button that opens the dialog; changes in dialog.js has its kinds.
function action(s, label, change, style = "") {
  return s.can_change && h(`button.${style}`, keyed(s.pool, change.kind, change.target, change.name, change.ids),
    { "data-change": JSON.stringify(change), "aria-label": [label, change.target ?? change.name].join(" ").trim() }, label);
}

// table takes columns of [heading, class], and rows of {key, style, cells}.
function table(columns, rows) {
  return h("table",
    h("thead", h("tr", columns.map(([heading, style = ""]) => h(`th.${style}`, { scope: "col" }, heading)))),
    h("tbody", rows.map((row) => h(`tr.${row.style ?? ""}`, row.key, row.cells.map((cell, i) => {
      const [heading, style = ""] = columns[i];
      return h(`td.${style}`, i > 0 && heading !== "" && { "data-label": heading }, cell);
    })))));
}

// firstOf returns as many items as are shown, and the button for the rest.
function firstOf(view, name, items, few) {
  const open = view.expanded.has(name);
  return [open ? items : items.slice(0, few),
    items.length > few && h("button", { "data-expand": name }, open ? "Show fewer" : `Show all ${items.length}`)];
}

// steady keeps the row whose button is pointed at or focused in its place, while the others change theirs.
function steady(card, items, keyOf) {
  const row = card.querySelector("tr:has(button:hover)") ?? card.querySelector("tr:has(button:focus-visible)");
  const at = items.findIndex((item) => keyOf(item)["data-key"] === row?.dataset.key);
  return at < 0 ? items : items.toSpliced(at, 1).toSpliced(row.sectionRowIndex, 0, items[at]);
}

// Outside enforce mode, pauses, blocks and limits are set but do nothing.
const enforced = (s, ...chips) => s.mode === "enforce" && chips;

function drawHeader(s, view) {
  document.title = `${Object.values(view.levels).includes("trouble") ? "⚠ " : ""}${s.instance} · poolgate`;
  show($("#instance"), s.instance);
  show($("#chips"),
    chip(`mode: ${s.mode}`, s.mode === "enforce" ? "dim" : "notice"),
    chip(`breaker: ${words(s.conns.breaker)}`, { closed: "dim", half_open: "notice" }[s.conns.breaker] ?? "trouble"),
    s.config.phase && chip(`phase: ${s.config.phase.name}`, "blue"),
    enforced(s, s.retries_frozen && chip("retries frozen", "notice"), s.draining && chip("draining", "trouble")),
    s.config.file_error && chip("config file refused", "trouble"),
    s.fleet?.error && chip("fleet store unreachable", "trouble"),
    !s.can_change && chip("read-only"));
}

const levelNames = { ok: "All clear", notice: "Worth a look", trouble: "Needs attention" };

function drawPools(s, view) {
  show($("#pools"), s.pools.length > 1 && s.pools.map((name) =>
    h("button.dot", keyed(name), tone(view.levels[name]), { "data-pool": name, "aria-current": name === s.pool, title: levelNames[view.levels[name]] }, name)));
}

function drawVerdict(s) {
  const b = s.bottleneck;
  show($("#verdict"), h("div.verdict", tone(b.level),
    h("div",
      h("h2.dot", levelNames[b.level]),
      h("p", { id: "sentence" }, b.sentence),
      b.next && h("p.dim", b.next.split("`").map((part, i) => (i % 2 ? h("code", part) : part)))),
    b.operation && b.kind !== "leak" && action(s, "Cap this operation…", { kind: "cap_operation", target: b.operation, conns: Math.ceil(s.limit / 10) }, "primary")));
}

// clearing is the change that ends overrides of one setting.
const clearing = (all) => ({ kind: "clear", ids: all.map((o) => o.id), published: all.some((o) => o.published), name: changes[all[0].kind].name(all[0]) });

function drawOverrides(s) {
  const timed = (name, note, from, until, end) => {
    const left = secondsUntil(s, until);
    return h("div.override", keyed(name, end.ids),
      h("div", h("b", name), h("small", note)),
      h("span.countdown", { title: `Reverts at ${clock(until)}` }, countdown(left)),
      action(s, "End", { ...end, name }),
      bar(left / (left - secondsUntil(s, from)), "notice"));
  };
  const { overrides, phase, trial } = s.config, by = (x) => `${x.owner}: ${x.reason}`;
  const note = (o) => by(o) + (o.published ? " · whole fleet" : "");
  const active = [
    ...overrides.filter((o) => !o.dormant).map((o) => timed(changes[o.kind].name(o), note(o), o.created, o.expires, clearing([o]))),
    ...(phase ? [timed(`Phase ${phase.name}`, phase.owner ? by(phase) : `by ${phase.source}`, phase.since, phase.until, { kind: "end_phase" })] : []),
    ...(trial ? [timed(`Trial of version ${trial.id}`, by(trial), trial.applied, trial.until, { kind: "end_trial" })] : []),
  ];
  show($("#overrides"),
    title("Overrides", active.length ? "each reverts by itself" : "none in force", h("div.buttons",
      action(s, "Resize", { kind: "resize", conns: s.max_conns }),
      action(s, "Freeze retries", { kind: "freeze_retries" }),
      action(s, "Breaker", { kind: "force_breaker" }),
      action(s, "Mode", { kind: "set_mode" }),
      action(s, "Drain", { kind: "drain" }))),
    h("div.overrides", active),
    h("div.list.dormant", overrides.filter((o) => o.dormant).map((o) => h("div", keyed(o.id),
      h("small", `Not in force while ${o.dormant}: ${changes[o.kind].name(o)} · ${note(o)} · ${countdown(secondsUntil(s, o.expires))} left`),
      action(s, "End", clearing([o]))))));
}

// The figures above a chart are the last five seconds, or the second under the pointer.
const moment = (view, otherwise) => (view.cursor ? `at ${clock(view.cursor.at)}` : otherwise);

function drawThroughput(s, view) {
  const card = $("#throughput"), now = view.cursor ?? s.recent, refused = sum(now.refused);
  const would = view.cursor ? now.would_refuse : sum(now.would_refuse), observing = s.mode === "observe";
  show(card,
    title("Goodput and refusals", moment(view, "per second"),
      h("button", { "data-zoom": "", title: "Change the span of the charts" }, `${view.zoom / 60000} min`)),
    h("div.figures", figure(number(now.goodput), "completed"), figure(number(refused), "refused", refused > 0),
      observing && figure(number(would), "would refuse")),
    chart(card, view, {
      label: "Completed and refused calls per second", scale: linearScale, format: number,
      series: [
        { color: "trouble", area: true, value: (p) => sum(p.refused) },
        ...(observing ? [{ color: "notice", thin: true, value: (p) => p.would_refuse }] : []),
        { color: "ok", area: true, value: (p) => p.goodput },
      ],
    }),
    h("div.legend", key("ok", "completed", ""),
      refused > 0 ? byCount(now.refused).map(([reason, n]) => key("trouble", words(reason), number(n))) : key("trouble", "refused", "")));
}

function drawTimes(s, view) {
  const card = $("#times"), now = view.cursor ?? s.recent;
  const line = (color, name, quantile) =>
    ({ color, thin: quantile === "p50", value: (p) => (p.hold.mean_seconds ? p[name][`${quantile}_seconds`] ?? 0 : null) });
  const value = (seconds) => (now.hold.mean_seconds ? duration(seconds) : "–");
  show(card,
    title("Wait against hold", moment(view, "of finished calls")),
    h("div.figures", figure(value(now.wait.p99_seconds), "wait p99"), figure(value(now.hold.p99_seconds), "hold p99"),
      now.sql?.mean_seconds > 0 && figure(`${Math.round(100 * now.sql.mean_seconds / now.hold.mean_seconds)}%`, "of hold in SQL")),
    chart(card, view, {
      label: "Wait and hold times", scale: logScale, format: duration,
      series: [line("blue", "hold", "p50"), line("notice", "wait", "p50"), line("blue", "hold", "p99"), line("notice", "wait", "p99")],
    }),
    h("div.legend", key("notice", "wait", ""), key("blue", "hold", ""),
      key("dim", "medians", `${value(now.wait.p50_seconds)} and ${value(now.hold.p50_seconds)}`, true)));
}

function drawPool(s, view) {
  const card = $("#pool"), now = view.cursor ?? s;
  const parts = [
    ...s.classes.map((c) => [c.running, `--tone: var(--${classColor(c.name)})`, "", `${c.name}: ${c.running}`]),
    [s.limit - s.running, "", "", "free"],
    [s.max_conns - Math.max(s.limit, s.running), "", "withheld", "held back by the adaptive limit"],
  ].filter(([n]) => n > 0);
  const many = Math.max(s.max_conns, s.running) > 60;
  show(card,
    title("Connections", moment(view, s.conns.dials ? `${s.conns.open} open, at most ${s.max_conns}` : `at most ${s.max_conns}`)),
    h("div.figures", figure(`${now.running} / ${now.limit}`, "in use"), figure(number(now.waiting), "waiting"),
      !view.cursor && figure(number(s.demand), "demand")),
    h(`div.slots.${many ? "many" : ""}`, parts.map(([n, style, name, hint]) =>
      Array.from({ length: many ? 1 : n }, () => h(`i.${name}`, { style: `flex: ${many ? n : 1}; ${style}`, title: hint })))),
    chart(card, view, {
      label: "Connections in use and callers waiting", scale: linearScale, format: number, height: 116,
      series: [
        { color: "notice", value: (p) => p.waiting },
        { color: "dim", thin: true, value: (p) => p.limit },
        { color: "blue", area: true, value: (p) => p.running },
      ],
    }),
    h("div.legend", key("blue", "in use", ""), key("notice", "waiting", ""), key("dim", "limit", "", true)));
}

const isIdle = (u) => u.running + u.waiting + u.recent.admitted + sum(u.recent.refused) === 0;

function usageColumns(s, ...times) {
  return [["In use", "wide.left"], ["Waiting"], ["Completed/s"], [s.mode === "observe" ? "Would refuse/s" : "Refused/s"],
    ...times.map((t) => [t]), ...(s.can_change ? [["", "actions"]] : [])];
}

function usageCells(s, u, color, times, buttons) {
  const counts = s.mode === "observe" ? u.recent.would_refuse : u.recent.refused, refused = sum(counts);
  return [
    h("span.meter", u.running, bar(u.running / s.limit, color)),
    u.waiting ? h("b", number(u.waiting)) : "0",
    number(u.recent.goodput),
    refused > 0 ? h("b.bad", { title: byCount(counts).map(([reason, n]) => `${words(reason)} ${number(n)}`).join(", ") }, number(refused)) : "0",
    ...times.map((t) => (u.recent.hold.mean_seconds ? duration(t) : "–")),
    ...(s.can_change ? [h("div.buttons", buttons)] : []),
  ];
}

// stopOrUndo is the button that stops some work, or that ends the overrides that stopped it.
function stopOrUndo(s, kind, target, stop, undo) {
  const found = s.config.overrides.filter((a) => a.kind === kind && a.target === target);
  return found.length ? action(s, undo, { ...clearing(found), target }) : action(s, stop, { kind, target });
}

function drawClasses(s, view) {
  const used = s.classes.filter((c) => c.total.admitted || !isIdle(c) || c.paused || c.reserve || c.max_conns);
  const ordered = view.expanded.has("classes") ? s.classes : [...used, ...s.classes.filter((c) => !used.includes(c))], keyOf = (c) => keyed(c.name);
  const [shown, more] = firstOf(view, "classes", steady($("#classes"), ordered, keyOf), used.length);
  show($("#classes"), title("Classes", "by priority", more),
    table([["Class"], ...usageColumns(s, "Wait p99", "Hold p99")], shown.map((c) => ({
      key: keyOf(c), style: isIdle(c) ? "idle" : "",
      cells: [
        [h("b.dot", tone(classColor(c.name)), c.name), c.shedding && chip("shedding", "trouble"),
          enforced(s, c.paused && chip("paused", "notice"), c.reserve > 0 && chip(`reserve ${c.reserve}`), c.max_conns > 0 && chip(`cap ${c.max_conns}`))],
        ...usageCells(s, c, classColor(c.name), [c.recent.wait.p99_seconds, c.recent.hold.p99_seconds], [
          action(s, "Cap", { kind: "cap_class", target: c.name, conns: Math.ceil(c.running / 2) || 1 }),
          stopOrUndo(s, "pause_class", c.name, "Pause", "Resume")]),
      ],
    }))));
}

const siteOf = (x, name) => x.site && x.site !== name && h("small", h("code", { title: x.site }, x.site.replaceAll(/[^\s(]*\//g, "")));

function drawOperations(s, view) {
  const keyOf = (op) => keyed(op.name, op.class), ordered = steady($("#operations"), s.operations, keyOf);
  const lastOfNote = ordered.findLastIndex((op) => !isIdle(op) || op.blocked || op.max_conns || op.max_wait_seconds || op.max_statement_seconds);
  const [shown, more] = firstOf(view, "operations", ordered, lastOfNote < 0 ? 8 : Math.min(8, lastOfNote + 1));
  show($("#operations"), title("Top operations", "by connections held", more),
    shown.length === 0 ? h("p.empty", "No work has arrived yet.") :
      table([["Operation"], ...usageColumns(s, "Mean wait", "Mean hold")], shown.map((op) => {
        const { wait, hold, sql } = op.recent, outside = sql.mean_seconds > 0 ? 1 - sql.mean_seconds / hold.mean_seconds : 0;
        return {
          key: keyOf(op), style: op.name === s.bottleneck.operation ? "flagged" : isIdle(op) ? "idle" : "",
          cells: [
            [h("b.dot", tone(classColor(op.class)), { title: `class ${op.class}` }, op.name),
              enforced(s, op.blocked && chip("blocked", "trouble"), op.max_conns > 0 && chip(`cap ${op.max_conns}`),
                op.max_wait_seconds > 0 && chip(`wait ≤ ${duration(op.max_wait_seconds)}`),
                op.max_statement_seconds > 0 && chip(`statement ≤ ${duration(op.max_statement_seconds)}`)),
              outside > 0.5 && chip(`${Math.round(100 * outside)}% outside SQL`, "notice"), siteOf(op, op.name)],
            ...usageCells(s, op, classColor(op.class), [wait.mean_seconds, hold.mean_seconds], [
              action(s, "Cap", { kind: "cap_operation", target: op.name, conns: Math.ceil(op.running / 2) || 1 }),
              action(s, "Limit", { kind: "limit", target: op.name }),
              stopOrUndo(s, "block_operation", op.name, "Block", "Unblock"),
              action(s, "Cancel", { kind: "cancel", target: op.name })]),
          ],
        };
      })));
}

const stateNames = { in_sql: "in SQL", idle_in_tx: "idle in transaction" };

// cause is what the server said of a stuck lease.
function cause({ statement, lock, blocker: b, unseen }) {
  const about = b && [b.operation && `${b.operation} in this pool`, b.user && `user ${b.user}`, b.application && `application ${b.application}`, b.state,
    b.tx_age_seconds && `transaction open for ${duration(b.tx_age_seconds)}`].filter(Boolean).join(", ");
  return [
    statement && h("code.statement", { title: statement }, statement),
    (lock || b) && h("small.bad", `Waits for ${lock || "a lock"}`, b && `, behind session ${b.id}`, about && ` (${about})`),
    b && siteOf(b, b.operation), unseen && h("small", unseen),
  ];
}

function drawHolders(s, view) {
  const [shown, more] = firstOf(view, "holders", s.holders, 8);
  show($("#holders"), title("Holders", s.leaks ? `${s.leaks} leaked, listed first` : "oldest first, no leaks", more),
    shown.length === 0 ? h("p.empty", "No connection is held.") :
      table([["Taken by"], ["State", "left"], ["Held for"]], shown.map((x) => {
        const labels = [...(x.tenant ? [["tenant", x.tenant]] : []), ...Object.entries(x.labels ?? {})];
        return {
          style: x.leaked ? "flagged" : "",
          cells: [
            [h("b.dot", tone(classColor(x.class)), x.operation), x.leaked && chip("leak", "trouble"), siteOf(x, x.operation),
              labels.length > 0 && h("small", labels.map((pair) => pair.join("=")).join(" · ")), cause(x)],
            stateNames[x.state] ?? words(x.state), duration(x.age_seconds),
          ],
        };
      })));
}

function drawFleet(s, view) {
  const fleet = s.fleet;
  if (!fleet) return show($("#fleet"));
  const members = (fleet.members ?? []).toSorted((a, b) => !!b.self - !!a.self || b.share - a.share);
  const [shown, more] = firstOf(view, "fleet", members, 8);
  show($("#fleet"), title(`Fleet ${fleet.name}`, `${sum(members.map((m) => m.share))} of ${fleet.budget} connections shared out`, more),
    fleet.error && h("p.error", fleet.error),
    table([["Member"], ["Share"], ["Demand"], ["Open"]], shown.map((m) => ({
      cells: [[h("b", m.instance), m.self && chip("this one", "blue"), m.state && chip(m.state, "notice"), m.service && h("small", m.service)],
        m.share, number(m.demand), m.open],
    }))));
}

function drawConfig(s, view) {
  const c = s.config, row = (id, name, note, side) => h("div", keyed(id), h("div", name, h("small", note)), side);
  const [versions, more] = firstOf(view, "versions", c.versions, 3);
  const ignored = ["stale", "repeated", "malformed"].filter((kind) => c.messages[kind]).map((kind) => `${c.messages[kind]} ${kind}`);
  show($("#config"), title("Config and phases", ignored.length > 0 && `messages ignored: ${ignored.join(", ")}`, more),
    c.file_error && h("p.error", `The file was refused, and nothing changed.\n${c.file_error}`),
    h("div.list",
      s.unmatched_rules.map((rule) => row(rule.name, h("code", rule.name), `this rule in ${rule.section} has matched no call`, chip("unmatched", "notice"))),
      versions.map((v) => row(v.id, [h("b", "Version "), h("code", v.id)], `${clock(v.applied)} · ${v.owner ? `${v.owner}: ${v.reason}` : v.previous ? "from the file" : "at start"}`,
        v.id === c.version.id ? chip("in force", "ok") : action(s, "Roll back", { kind: "rollback", target: v.id }))),
      c.phases.map((p) => row(p.name, h("b", `Phase ${p.name}`), `lasts ${duration(p.lasts_seconds)}${p.next ? ` · next in ${duration(secondsUntil(s, p.next))}` : ""}`,
        p.name === c.phase?.name ? chip("in force", "ok") : action(s, "Enter", { kind: "phase", target: p.name })))));
}

function drawEvents(s, view) {
  const [shown, more] = firstOf(view, "events", s.config.events, 5);
  show($("#events"), title("Changes", "dotted lines in the charts", more),
    shown.length === 0 ? h("p.empty", "Nothing has been changed.") :
      h("div.list", shown.map((e) => h("div",
        h("div", h("b", `${e.what[0].toUpperCase()}${e.what.slice(1)}: `), e.detail, e.owner && h("small", `${e.owner}: ${e.reason}`)),
        h("time", clock(e.time))))));
}

const charts = [drawThroughput, drawTimes, drawPool];
const sections = [drawHeader, drawPools, drawVerdict, drawOverrides, ...charts, drawClasses, drawOperations, drawHolders, drawFleet, drawConfig, drawEvents];

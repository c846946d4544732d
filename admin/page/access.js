
// The token, and the calls that carry it.

const answerWithin = 4000, changeWithin = 15000;
const api = `${location.pathname.replace(/^\/+/, "/").replace(/\/*$/, "")}/api/v1/`;

function attempt(risky, otherwise) {
  try {
    return risky();
  } catch {
    return otherwise;
  }
}

// A browser that blocks storage throws at any use of it. The page then remembers nothing.
const recall = (storage, name) => attempt(() => window[storage].getItem(name), null) ?? "";
const remember = (storage, name, value) => attempt(() => window[storage].setItem(name, value));

// A token is stored only once the instance has accepted it.
const access = { token: recall("sessionStorage", api), proven: true, denied: false };

const offerToken = (token) => Object.assign(access, { token: token.trim(), proven: false, denied: false });

function settleToken(accepted) {
  Object.assign(access, { token: accepted ? access.token : "", proven: true, denied: !accepted });
  remember("sessionStorage", api, access.token);
}

// A token in the fragment never reaches a server's log. It is taken out of the
// address bar so that it is not passed on with a link.
function takeTokenFromAddress() {
  if (!location.hash.startsWith("#token=")) return;
  const token = location.hash.slice("#token=".length);
  offerToken(attempt(() => decodeURIComponent(token), token));
  history.replaceState(null, "", location.pathname + location.search);
}

const failure = (message, status) => Object.assign(new Error(message), { status });

// A header holds bytes, and no control character. The instance compares UTF-8.
function authorization() {
  if (/[\0-\x08\n-\x1f\x7f]/.test(access.token)) throw failure("the token cannot be sent", 401);
  return access.token && { Authorization: `Bearer ${Array.from(new TextEncoder().encode(access.token), (byte) => String.fromCharCode(byte)).join("")}` };
}

// call throws an error that has a status if there was an answer.
async function call(pool, route, body) {
  const response = await fetch(api + (pool ? `pools/${encodeURIComponent(pool)}/` : "") + route, {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", ...authorization() },
    body: body && JSON.stringify(body),
    signal: AbortSignal.timeout(body ? changeWithin : answerWithin),
  });
  const reply = await response.json().catch(() => null);
  if (response.ok && reply) return reply;
  throw failure(reply?.error ?? `the answer was ${response.status}`, response.status);
}

"use strict";
// Logging in, sending forms, and keeping the page level with the run.
// After an update the document gets the event "updated". An element with data-keep is never updated.
{
  const SECRET = "qedflow-secret";
  const POLL_MS = 2000;
  // The reader sets these, not the server.
  const READERS = new Set(["open", "aria-disabled"]);

  const post = (address, body, secret = localStorage.getItem(SECRET) ?? "") =>
    fetch(address, { method: "POST", body, headers: { "x-qedflow-secret": secret } });

  function tell(form, text, tone) {
    Object.assign(form.querySelector("output"), { textContent: text, className: tone });
  }

  async function logIn(secret) {
    const response = await post("/enter", null, secret).catch(() => null);
    if (!response?.ok) {
      return tell(document.getElementById("login"), "That is not this console's password.", "fault");
    }
    localStorage.setItem(SECRET, secret);
    if (location.pathname === "/enter") location.replace("/");
    else location.reload();
  }

  function patchChildren(old, fresh) {
    const named = new Map([...old.children].filter((e) => e.id).map((e) => [e.id, e]));
    const wanted = new Set([...fresh.children].map((e) => e.id));
    // What has gone is removed first, since moving an element would cost it its focus.
    for (const [id, element] of named) if (!wanted.has(id)) element.remove();
    let next = old.firstChild;
    for (const node of [...fresh.childNodes]) {
      let twin = node.id ? named.get(node.id) : next && !next.id && next;
      if (twin?.nodeName !== node.nodeName) twin = null;
      if (!twin) {
        old.insertBefore(node, next);
        continue;
      }
      if (node.id) {
        named.delete(node.id);
        while (next && !next.id) {
          const stale = next;
          next = next.nextSibling;
          stale.remove();
        }
      }
      if (twin === next) next = next.nextSibling;
      else old.insertBefore(twin, next);
      patch(twin, node);
    }
    while (next) {
      const stale = next;
      next = next.nextSibling;
      stale.remove();
    }
  }

  function patch(old, fresh) {
    if (old.isEqualNode(fresh)) return;
    if (old.nodeType !== Node.ELEMENT_NODE) return void (old.nodeValue = fresh.nodeValue);
    if (old.matches("[data-keep], output, textarea")) return;
    for (const { name } of [...old.attributes]) {
      if (!fresh.hasAttribute(name) && !READERS.has(name)) old.removeAttribute(name);
    }
    for (const { name, value } of fresh.attributes) {
      if (old.getAttribute(name) !== value && !READERS.has(name)) old.setAttribute(name, value);
    }
    patchChildren(old, fresh);
  }

  async function update(address = location.href) {
    const response = await fetch(address);
    if (!response.ok) throw new Error(response.statusText);
    if (response.redirected) return location.replace(response.url);
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
    // Things appear above the reader, so the place is an element, not an offset.
    const marks = scrollY ? [...document.querySelectorAll("main [id]")] : [];
    const mark = marks.find((e) => e.getBoundingClientRect().top > 0 && e.getBoundingClientRect().height);
    const top = mark?.getBoundingClientRect().top;
    for (const id of ["top", "main"]) patch(document.getElementById(id), fresh.getElementById(id));
    const moved = mark && document.getElementById(mark.id);
    if (moved) scrollBy(0, moved.getBoundingClientRect().top - top);
    document.title = fresh.title;
    document.body.dataset.version = fresh.body.dataset.version;
    document.dispatchEvent(new Event("updated"));
  }

  // A page with a slow part comes without it, and links to itself with it.
  async function fillIn() {
    const link = document.getElementById("awaited");
    if (link) await update(link.href).catch(() => {});
  }

  async function follow() {
    const began = performance.now();
    if (!document.hidden && getSelection().isCollapsed) {
      let answers = true;
      try {
        const response = await fetch(`${document.body.dataset.base}/version`);
        answers = response.ok;
        if (answers && (await response.text()) !== document.body.dataset.version) await update();
      } catch {
        answers = false;
      }
      document.getElementById("offline").hidden = answers;
    }
    // A page that is slow to make is asked for less often.
    followIn(Math.min(30000, Math.max(POLL_MS, 20 * (performance.now() - began))));
  }

  const followIn = (ms) => fillIn().then(() => setTimeout(follow, ms));

  const base64 = (file) =>
    new Promise((resolve, reject) => {
      const reader = new FileReader();
      reader.onload = () => resolve(reader.result.slice(reader.result.lastIndexOf(",") + 1));
      reader.onerror = reject;
      reader.readAsDataURL(file);
    });

  async function send(form) {
    const fields = {};
    for (const [name, value] of new FormData(form)) {
      if (!(value instanceof File)) fields[name] = value;
      else if (value.name) Object.assign(fields, { file_name: value.name, file: value.size ? await base64(value) : "" });
    }
    const response = await post(form.getAttribute("action"), JSON.stringify(fields));
    if (!response.ok) return tell(form, await response.text(), "fault");
    const { message, go } = await response.json();
    if (go) return location.assign(go);
    form.reset();
    tell(form, message, "good");
    await update().catch(() => {});
    // A form can go with the update, as an answered question does.
    const receipt = document.getElementById("receipt");
    if (!form.isConnected && receipt) {
      Object.assign(receipt, { textContent: message, hidden: false });
      receipt.focus();
    }
  }

  document.addEventListener("submit", async (event) => {
    const form = event.target;
    if (!form.matches(".action[method=post]")) return;
    event.preventDefault();
    if (form.id === "login") return logIn(form.elements.secret.value.trim());
    const button = form.querySelector("button");
    if (button.ariaDisabled) return;
    button.ariaDisabled = "true";
    tell(form, "Working…", "quiet");
    await send(form).catch(() => tell(form, "The console does not answer. Start it again with qedflow ui.", "fault"));
    button.ariaDisabled = null;
  });

  if (document.getElementById("login")) {
    const linked = location.pathname === "/enter" && location.hash.slice(1);
    if (linked) {
      history.replaceState(null, "", "/enter");
      logIn(linked);
    }
  } else if (document.body.dataset.version) {
    followIn(POLL_MS);
  }
}

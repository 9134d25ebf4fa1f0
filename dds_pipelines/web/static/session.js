// For Dagster's UI, which would go blank once the session has ended: it leads to the login instead.
"use strict";

{
  const send = window.fetch;
  window.fetch = async (...request) => {
    const answer = await send(...request);
    if (answer.status === 401 && new URL(answer.url).origin === location.origin) {
      location.assign(`/dds/login?next=${encodeURIComponent(location.pathname + location.search)}`);
    }
    return answer;
  };
  // The UI loads its parts as it needs them, and after one has failed it asks for nothing more.
  const probe = () => window.fetch("/dds/api/runs?limit=1");
  window.addEventListener("error", (event) => event.target instanceof HTMLScriptElement && probe(), true);
  window.addEventListener("load", probe);
}

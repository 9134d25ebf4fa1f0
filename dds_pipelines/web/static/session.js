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
}

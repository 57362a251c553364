// What the page shows is all in its address, as in #jobs/ID?state=Failed, so that it survives a reload.

export function currentRoute() {
  const [, view, id = "", query] = location.hash.match(/^#?([^/?]*)(?:\/([^?]*))?\??(.*)$/s);
  return { view, id, query: Object.fromEntries(new URLSearchParams(query)) };
}

// Leaves out the values that are empty.
export function queryString(query) {
  return String(new URLSearchParams(Object.entries(query).filter(([, value]) => value)));
}

export function href(view, id = "", query = {}) {
  const rest = queryString(query);
  return `#${view}${id && `/${id}`}${rest && `?${rest}`}`;
}

// `query.pages` has the cursor of each later page that was turned to.
export const cursors = (query) => query.pages?.match(/\d{1,15}/g) ?? [];

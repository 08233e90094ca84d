// Building elements. Text from a run reaches the page only through `element`, as text nodes and attribute values.

const ROWS_AT_ONCE = 80;
const byId = (id) => document.getElementById(id);

function element(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(3).filter(Boolean));
  return node;
}

const number = (value) => value.toLocaleString("en");
const counted = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
const tag = (style, text) => element("span", { class: `tag ${style}` }, text);
const faint = (text) => text && element("span", { class: "faint" }, text);
const option = (text, value = text) => element("option", { value }, text);

// A list that grows as it is scrolled, so that a change of filter costs the same for any size of run.
function growingList(container, more, render) {
  let items = [];
  let drawn = 0;
  const fixed = [...container.children];
  const grow = (count = ROWS_AT_ONCE) => {
    const added = items.slice(drawn, drawn + count).map(render);
    container.append(...added);
    drawn += added.length;
    more.hidden = drawn === items.length;
    return added[0];
  };
  more.addEventListener("click", () => grow()?.querySelector("button, summary").focus());
  new IntersectionObserver((entries) => entries.at(-1).isIntersecting && grow()).observe(more);
  return {
    show(newItems) {
      [items, drawn] = [newItems, 0];
      container.replaceChildren(...fixed);
      more.parentElement.scrollTop = 0;
      grow();
    },
    // The row of the first item that passes the test, drawn now if it wasn't yet.
    rowOf(test) {
      const place = items.findIndex(test);
      if (place >= drawn) grow(place + 1 - drawn);
      return place < 0 ? null : container.children[fixed.length + place];
    },
  };
}

// frame.py joins the scripts into one module. Users' text only ever becomes text nodes.

const byId = (id) => document.getElementById(id);
const product = (numbers) => numbers.reduce((a, b) => a * b, 1);
const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

function element(tag, className = "", ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

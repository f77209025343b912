// A report has no script of its own. On the site, each of its commands gets a button that copies it.
for (const block of document.querySelectorAll(".qresearch pre")) {
  const text = block.textContent;
  const button = document.createElement("button");
  button.textContent = "Copy";
  button.style = "float: right; margin-left: .5rem; user-select: none";
  button.onclick = () => navigator.clipboard.writeText(text).then(() => (button.textContent = "Copied"));
  block.prepend(button);
}

// The button for light and dark, which every page has.

// Where the browser keeps nothing for this page, the choice lasts until it is closed.
function theme(chosen) {
  const { style } = document.documentElement;
  try {
    if (chosen) localStorage.setItem("opvary-theme", (style.colorScheme = chosen));
    else style.colorScheme = localStorage.getItem("opvary-theme") ?? "";
  } catch {
    style.colorScheme = chosen ?? "";
  }
}

function switchTheme() {
  const { colorScheme } = document.documentElement.style;
  theme((colorScheme ? colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches) ? "light" : "dark");
}

document.getElementById("theme").onclick = switchTheme;
theme();

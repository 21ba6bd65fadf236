// The button for light and dark, which every page has.

// Stores and applies a theme, or applies the stored one. Without local storage, a choice lasts until the page closes.
function applyTheme(chosen) {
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
  applyTheme((colorScheme ? colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches) ? "light" : "dark");
}

document.getElementById("theme").onclick = switchTheme;
applyTheme();

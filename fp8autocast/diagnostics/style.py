"""The page's style sheet."""

STYLE = """
:root { --ink: #1c2430; --faint: #5d6876; --line: #dfe3e8; --panel: #f6f7f9; }
.bad { --tone: #b3202a; } .warn { --tone: #d98a0b; } .note { --tone: #9aa5b3; } .good { --tone: #2a8a55; }
.over { --tone: #e0703a; } .under { --tone: #3f7fc0; }
* { box-sizing: border-box; }
body { max-width: 1240px; margin: 0 auto; padding: 24px 28px 48px; background: #fff; color: var(--ink);
  font: 14px/1.45 system-ui, sans-serif; }
h1 { margin: 0 0 14px; font-size: 24px; }
h2 { margin: 30px 0 2px; font-size: 18px; }
h3 { height: 22px; margin: 0; font-size: 14px; }
p { margin: 0 0 12px; color: var(--faint); }
code, .all td:first-child { font: 12px/16px ui-monospace, monospace; }
.wide { overflow-x: auto; }
.key { display: inline-block; width: 10px; height: 10px; margin: 0 4px 0 2px; background: var(--tone); }

.tiles { display: grid; grid-template-columns: repeat(auto-fit, minmax(140px, 1fr)); gap: 10px; }
.tiles div { padding: 8px 14px 10px; border-radius: 6px; background: var(--panel); color: var(--faint); }
.tiles b { display: block; color: var(--tone, var(--ink)); font-size: 22px; }
.findings { margin: 14px 0 0; padding: 0; list-style: none; }
.findings li { margin-top: 8px; padding: 2px 12px; border-left: 4px solid var(--tone); overflow-wrap: anywhere; }

input { position: absolute; opacity: 0; }
label { display: inline-block; margin: 0 6px 12px 0; padding: 3px 12px; border: 1px solid var(--line);
  border-radius: 14px; cursor: pointer; }
input:checked + label { border-color: var(--ink); background: var(--ink); color: #fff; }
input:focus-visible + label { outline: 2px solid #3f7fc0; outline-offset: 1px; }
#relative:checked ~ * .absolute, #absolute:checked ~ * .relative { display: none; }
.maps { display: grid; grid-template-columns: max-content repeat(3, minmax(256px, 1fr)); gap: 0 20px;
  padding: 0 12px 8px 0; }
.names { position: relative; width: calc(var(--letters) * 1ch); margin: 56px -12px 0 0;
  font: 12px/16px ui-monospace, monospace; }
.names div { position: absolute; right: 0; margin-top: -8px; white-space: pre; }
.legend, .axis { display: flex; flex-wrap: wrap; justify-content: space-between; color: var(--faint); font-size: 11px; }
.legend { height: 34px; align-content: start; }
.legend i { width: 100%; height: 8px; border-radius: 2px; }
.map { position: relative; outline: 1px solid var(--line);
  background: repeating-linear-gradient(135deg, #fff 0 4px, var(--line) 4px 5px); }
.map img { position: absolute; width: 100%; height: 100%; image-rendering: pixelated; }
.map div { position: relative; height: var(--row); }
.map div:hover { z-index: 1; outline: 1px solid var(--ink); }
.map .bad::after, .map .warn::after { content: ""; position: absolute; right: -10px; width: 7px; height: 100%;
  min-height: 3px; background: var(--tone); }
.axis { margin-top: 4px; }

.curves { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(340px, 100%), 1fr)); gap: 12px; }
figure { margin: 0; padding: 10px 12px 6px; border: 1px solid var(--line); border-radius: 6px; overflow: hidden; }
figcaption span { display: block; color: var(--faint); font-size: 12px; }
svg { display: block; width: 100%; fill: none; }
svg text { fill: var(--faint); font-size: 10px; }
svg .end { text-anchor: end; }
.grid { stroke: var(--line); }
.covered { stroke: #e0703a; stroke-dasharray: 4 3; }
polyline { stroke: #1f5aa0; stroke-width: 1.2; stroke-linejoin: round; }

table { width: 100%; border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums; }
th, td { padding: 4px 14px 4px 0; border-bottom: 1px solid var(--line); text-align: right; white-space: nowrap; }
th:nth-child(-n+2), td:nth-child(-n+2), .said { text-align: left; }
.said { color: var(--faint); }
.bar { width: 100%; min-width: 120px; }
.bar div { display: flex; }
.bar i { height: 11px; background: var(--tone); }
details { margin-top: 30px; }
summary { font-size: 18px; font-weight: bold; cursor: pointer; }
"""

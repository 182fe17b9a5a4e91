"""The look of the report. Every rule is scoped, so that a notebook around it keeps its own."""

_LIGHT = """--page:#f6f7f9; --card:#fff; --ink:#1b2230; --muted:#5d6879; --line:#e1e5eb;
--accent:#3563d8; --pale:#b4c1d9; --bad:#b3261e; --bad-tint:#fdeceb; --warn:#8a5300;
--warn-tint:#fff2d6; --mark:#e59a1c; --loss:#d5f3de; --well:#f1f3f6;"""
_DARK = """--page:#12161d; --card:#1a202a; --ink:#e6eaf1; --muted:#9aa6b8; --line:#2c3543;
--accent:#7ea2ff; --pale:#4c5a75; --bad:#ff9d96; --bad-tint:#43211f; --warn:#f3c062;
--warn-tint:#3c2f12; --mark:#e0a53f; --loss:#1d4a2e; --well:#232b37;"""

SCOPE = "datamodules-report"

_RULES = """
& {LIGHT background:var(--page); color:var(--ink); max-width:1080px; margin:0 auto;
  padding:32px 24px; font:15px/1.5 Inter,system-ui,-apple-system,"Segoe UI",Roboto,sans-serif;
  overflow-wrap:anywhere; box-sizing:border-box}
& * {box-sizing:border-box; margin:0; padding:0}
& h1 {font-size:30px; line-height:1.2; letter-spacing:-.02em; margin:2px 0 4px}
& h2 {font-size:20px; letter-spacing:-.01em; margin:36px 0 10px}
& h2:first-child {margin-top:0}
& h3 {font-size:15px}
& a {color:var(--accent); text-decoration:none; font-weight:600}
& code, & .text {font:12.5px/1.55 ui-monospace,SFMono-Regular,Menlo,Consolas,monospace}
& code {background:var(--well); color:inherit; border-radius:4px; padding:1px 5px}
& .muted, & .axis, & .legend {color:var(--muted); font-size:13px}
& .lead {color:var(--muted); margin:-4px 0 12px}
& .card, & .chart, & .tile {background:var(--card); border:1px solid var(--line);
  border-radius:10px; padding:16px 18px; min-width:0}
& .card + .card, & .chart + .charts {margin-top:12px}
& .cards {display:grid; gap:12px;
  grid-template-columns:repeat(auto-fill,minmax(min(325px,100%),1fr))}
& .cards .card {margin:0}
& .cards .card:not(.small) {grid-column:1/-1}
& .card > * + * {margin-top:10px}
& .tiles {display:flex; flex-wrap:wrap; gap:12px; margin-top:20px}
& .tile {flex:1 1 96px; padding:12px 18px; overflow-wrap:normal; min-width:fit-content}
& .tile b {display:block; font-size:26px; line-height:1.25; letter-spacing:-.02em}
& .tile.dropped b {color:var(--bad)}
& .tile.flagged b {color:var(--warn)}
& .badge {display:inline-block; border-radius:99px; padding:1px 9px; font-size:12px;
  font-weight:600; background:var(--well); color:var(--muted); white-space:nowrap}
& .badge.dropped, & .badge.cut {background:var(--bad-tint); color:var(--bad)}
& .badge.flagged {background:var(--warn-tint); color:var(--warn)}
& .heading {display:flex; flex-wrap:wrap; gap:4px 10px; align-items:baseline}
& .heading h3 {font-size:17px}
& .heading h3::first-letter {text-transform:uppercase}
& .heading code {margin-left:auto}
& table {border-collapse:collapse; width:100%; font-size:14px; color:inherit; table-layout:auto}
& tr, & tbody tr:nth-child(n) {background:none}
& th, & td {text-align:left; padding:6px 14px 6px 0; vertical-align:baseline}
& tr + tr > * {border-top:1px solid var(--line)}
& th {color:var(--muted); font-weight:500; font-size:13px; white-space:nowrap}
& .count {text-align:right; white-space:nowrap; font-variant-numeric:tabular-nums}
& .kind {overflow-wrap:normal; width:12em}
& .listed td:first-child {width:40%}
& .scroll {overflow-x:auto}
& .values td, & .values th {text-align:right; white-space:nowrap; font-size:13px}
& .charts {display:grid; gap:12px; grid-template-columns:repeat(auto-fit,minmax(250px,1fr))}
& .bins {display:flex; gap:1px; align-items:end; height:96px; margin-top:10px;
  border-bottom:1px solid var(--pale)}
& .bins i {flex:1; background:var(--accent); border-radius:2px 2px 0 0}
& .bins .beyond {background:var(--mark)}
& .axis {display:flex; justify-content:space-between; margin-top:3px; font-size:12px}
& .constant {font-size:22px; font-weight:600; margin-top:8px}
& .classes {display:grid; grid-template-columns:fit-content(32%) 1fr; gap:7px 14px;
  align-items:center; margin-top:12px; font-size:14px}
& .bar {display:flex; gap:7px; align-items:center; font-size:12px; line-height:14px;
  color:var(--muted); white-space:nowrap}
& .bar i, & .key::before {height:11px; border-radius:2px; background:var(--accent)}
& .before:not(:only-child) i, & .key.before:not(:only-child)::before {background:var(--pale)}
& .key {margin-right:16px; display:inline-block}
& .key::before {content:""; display:inline-block; width:11px; margin-right:6px}
& .grid {display:grid; gap:14px 10px; grid-template-columns:repeat(auto-fill,minmax(112px,1fr))}
& .grid.cases {grid-template-columns:repeat(auto-fill,minmax(140px,1fr))}
& .grid.pairs {grid-template-columns:repeat(auto-fill,minmax(260px,1fr)); gap:18px 24px}
& .grid.texts {grid-template-columns:repeat(auto-fit,minmax(min(400px,100%),1fr))}
& .grid.texts.pairs {grid-template-columns:1fr}
& .pair {display:grid; grid-template-columns:1fr 1fr; gap:6px}
& figure, & .pair > * {min-width:0}
& figcaption, & .why {font-size:12px; line-height:1.35; margin-top:4px}
& .why {color:var(--muted)}
& img {display:block; width:100%; aspect-ratio:1; object-fit:contain; border-radius:6px;
  background:var(--well)}
& .pixels {image-rendering:pixelated}
& .text {white-space:pre-wrap; background:var(--well); border-radius:6px; padding:10px 12px;
  max-height:320px; overflow:auto; unicode-bidi:plaintext}
& mark {background:var(--loss); color:inherit; border-radius:2px}
& .fault {background:var(--bad-tint); color:var(--bad); outline:1px solid; border-radius:2px}
& ul {padding-left:20px}
& li + li {margin-top:4px}
& dl {display:grid; grid-template-columns:repeat(auto-fill,minmax(150px,1fr)); gap:10px 18px}
& dt {color:var(--muted); font-size:12px}
& dd {font-size:14px}
& dl .wide {grid-column:1/-1}
@media (max-width:600px) {
  & {padding:20px 12px}
  & h1 {font-size:24px}
  & .card, & .chart, & .tile {padding:12px}
  & .tiles {gap:8px}
  & .tile {flex-basis:40%}
  & .example {display:none}
  & .grid {grid-template-columns:repeat(3,1fr)}
  & .grid.cases {grid-template-columns:1fr 1fr}
  & .grid.pairs, & .grid.texts, & .texts .pair {grid-template-columns:1fr}
  & dl {grid-template-columns:1fr 1fr}
}
"""

FRAGMENT = _RULES.replace("LIGHT", _LIGHT).replace("&", f".{SCOPE}")
DOCUMENT = f"""body {{margin:0; {_LIGHT} background:var(--page)}}
@media (prefers-color-scheme:dark) {{body, body .{SCOPE} {{{_DARK} color-scheme:dark}}}}"""

"""Draws a plan as one HTML page, with no scripts and no other files."""

from __future__ import annotations

from html import escape

from graphc.plan.peak import alive_at_peak, last_values, layer_of, peak_step, source_of
from graphc.plan.plan import Plan
from graphc.plan.report import Report
from graphc.support.units import format_bytes

WIDTH, HEIGHT, LEFT, BOTTOM = 1000, 400, 84, 40
STYLE = """
body { font: 14px/1.45 system-ui, sans-serif; color: #1f2328; background: #fff; max-width: 1100px; margin: 24px auto;
  padding: 0 16px }
h1 { font-size: 20px; margin: 0 0 12px } h2 { font-size: 15px; margin: 20px 0 6px } p, dt, th { color: #59636e }
p { margin: 4px 0 } dl { display: flex; flex-wrap: wrap; gap: 8px 36px; margin: 0 } dd { margin: 0; font-size: 18px }
svg { width: 100% } text { font-size: 12px; fill: #59636e } rect:hover { fill: #1f2328 }
table { border-collapse: collapse; width: 100% } td, th { text-align: left; padding: 3px 14px 3px 0; font-weight: 400 }
td { border-top: 1px solid #e4e8ec; overflow-wrap: anywhere } .number { text-align: right; white-space: nowrap }
i { display: inline-block; height: 10px }
"""


def _drawing(plan: Plan, colours: dict[str, str]) -> str:
    """Return an SVG of the arena: a box for each buffer over its steps and addresses, and the curve of live bytes.

    `colours` holds a CSS colour for each layer's name.
    """
    live, nodes = plan.live_bytes(), last_values(plan, len(plan.graph.nodes))
    across, up = WIDTH / len(live), HEIGHT / max(plan.arena_bytes, 1)
    parts = []
    for number, (first, last) in plan.lifetimes().items():
        if node := nodes.get(number):
            size, offset, _ = plan.buffers[number]
            label = f"{layer_of(node)}: {node.op.name} {node.type}\n{format_bytes(size)} at {offset}\n{source_of(node)}"
            box = f'x="{first * across:.2f}" y="{HEIGHT - (offset + size) * up:.2f}"'
            box += f' width="{(last + 1 - first) * across:.2f}" height="{size * up:.2f}"'
            parts.append(f'<rect {box} fill="{colours[layer_of(node)]}"><title>{escape(label)}</title></rect>')
    curve = "".join(f"V{HEIGHT - size * up:.1f}H{(step + 1) * across:.2f}" for step, size in enumerate(live))
    parts.append(f'<path id="live" d="M0 {HEIGHT}{curve}" fill="none" stroke="#1f2328" pointer-events="none"/>')
    parts.append(
        f'<path d="M{(peak_step(plan) + 0.5) * across:.1f} -8V{HEIGHT}" stroke="#cf222e" stroke-dasharray="4"/>'
    )
    parts.append(f'<path d="M0 0V{HEIGHT}H{WIDTH}" fill="none" stroke="#59636e"/>')
    for share in 0, 0.25, 0.5, 0.75, 1:
        address = format_bytes(round(plan.arena_bytes * share))
        parts.append(f'<text x="-8" y="{HEIGHT * (1 - share) + 4}" text-anchor="end">{address}</text>')
        parts.append(
            f'<text x="{WIDTH * share}" y="{HEIGHT + 18}" text-anchor="middle">{round(len(live) * share)}</text>'
        )
    parts.append(f'<text x="{WIDTH / 2}" y="{HEIGHT + 36}" text-anchor="middle">step</text>')
    box = f"{-LEFT} -12 {WIDTH + LEFT + 20} {HEIGHT + BOTTOM + 12}"
    return f'<svg viewBox="{box}" role="img" aria-label="buffers over time and address">{"".join(parts)}</svg>'


def page(plan: Plan, title: str) -> str:
    """Return an HTML page with the plan's sizes, a drawing of its arena, and a table of what is live at the peak."""
    report, layers = Report.of(plan), dict.fromkeys(map(layer_of, plan.graph.nodes))
    colours = {layer: f"hsl({(210 + index * 47) % 360} 55% 68%)" for index, layer in enumerate(layers)}
    sizes = {
        "total": report.total_bytes,
        "arena": report.arena_bytes,
        "live peak": report.live_peak_bytes,
        "weights and state": report.state_bytes,
        "kernel scratch": report.scratch_bytes,
        "arena without planning": report.no_reuse_bytes,
    }
    figures = "".join(f"<div><dt>{name}</dt><dd>{format_bytes(size)}</dd></div>" for name, size in sizes.items())
    holders = alive_at_peak(plan)
    rows = "".join(
        f"<tr><td>{escape(layer)}</td><td>{escape(source)}</td><td class=number>{buffers}</td>"
        f'<td class=number>{format_bytes(size)}</td><td><i style="width: {200 * size / max(holders[0].bytes, 1):.0f}px;'
        f' background: {colours[layer]}"></i></td></tr>'
        for layer, source, buffers, size in holders
    )
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{escape(title)}</title><style>{STYLE}</style>
<h1>{escape(title)}</h1><dl>{figures}</dl>
<h2>The arena</h2>
<p>Each box is a buffer, coloured by layer; point at one for its name. The black line is the bytes alive, and the red
one marks their peak.</p>
{_drawing(plan, colours)}
<h2>Alive at the peak</h2>
<table><tr><th>layer<th>source<th class=number>buffers<th class=number>size<th></tr>{rows}</table>
</html>
"""

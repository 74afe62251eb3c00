"""Draws the README's table of ratios: python3 bench/chart.py > docs/speed.svg"""

import re
from html import escape
from pathlib import Path

WIDTH, ROW, TOP, LEFT, RIGHT = 860, 26, 34, 500, 60


def main() -> None:
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    rows = re.findall(r"^\| (.+) \| (.+) \| (.+) \| ([\d.]+) \|$", readme, re.MULTILINE)
    unit = (WIDTH - LEFT - RIGHT) / max(float(ratio) for *_, ratio in rows)
    height, even = TOP + ROW * len(rows) + 10, LEFT + unit
    print(f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}"')
    print('  font-family="sans-serif" font-size="13" fill="#1f2328">')
    print('<rect width="100%" height="100%" rx="6" fill="#fff"/>')
    for place, (work, precision, peer, ratio) in enumerate(rows):
        y, length = TOP + ROW * place, unit * float(ratio)
        colour = "#2563eb" if float(ratio) > 1 else "#9ca3af"
        print(f'<text x="{LEFT - 8}" y="{y + 14}" text-anchor="end">{escape(work)}')
        print(f'  <tspan fill="#6b7280">{escape(precision)}, against {escape(peer)}</tspan></text>')
        print(f'<rect x="{LEFT}" y="{y}" width="{length:.1f}" height="19" fill="{colour}"/>')
        print(f'<text x="{max(LEFT + length, even) + 6:.1f}" y="{y + 14}">{ratio}×</text>')
    print(f'<path d="M{even:.1f} {TOP - 8}V{height - 8}" stroke="#1f2328" stroke-dasharray="3"/>')
    print(f'<text x="{even:.1f}" y="{TOP - 14}" text-anchor="middle">as fast as the peer</text>')
    print("</svg>")


if __name__ == "__main__":
    main()

"""Tables for reports."""


def markdown_table(header, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def comparison(medians, ours, rivals):
    """A table of `{row: {column: seconds of each variant}}`, with the ratio of the fastest of `rivals` to `ours`.

    A column shows its fastest variant.
    """
    columns = list(dict.fromkeys([ours, *rivals, *(column for times in medians.values() for column in times)]))
    rows = []
    for name, times in medians.items():
        best = {column: min(seconds) for column, seconds in times.items()}
        theirs = [best[column] for column in rivals if column in best]
        ratio = f"{min(theirs) / best[ours]:.2f}" if theirs and ours in best else ""
        rows.append([f"`{name}`", *(milliseconds(best[x]) if x in best else "" for x in columns), ratio])
    return markdown_table(["Workload", *columns, "Ratio"], rows)


def milliseconds(seconds):
    return f"{seconds * 1e3:,.0f}" if seconds >= 0.1 else f"{seconds * 1e3:#.3g}"

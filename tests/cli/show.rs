//! The part of a table that `show --columns --where` prints.

use serde_json::json;

use crate::common::*;

/// With 100 rows in `rows`, of which every tenth has a `remark`, and two arms of `scaled`.
fn project() -> Project {
    let project = Project::new(
        "rows: {op: data.load, with: {source: r.jsonl}}
        scaled: {op: data.map, matrix: {by: [1, 2]}, inputs: {data: rows}, with: {columns: {size: '{{ n * ${by} }}'}}}
        none: {op: data.filter, inputs: {data: rows}, with: {where: n < 0}}",
    );
    let row = |n: usize| {
        let mut row = json!({"n": n, "word": format!("w{n}"), "score": (n != 50).then_some(n % 2)});
        if n % 10 == 9 {
            row["remark"] = json!("=late");
        }
        row
    };
    project.write_rows("r.jsonl", (0..100).map(row));
    project.run("");
    project
}

/// Standard output and standard error.
#[track_caller]
fn show(project: &Project, arguments: &str, condition: &str, status: i32) -> (String, String) {
    let mut command = project.command(&format!("show p.yaml {arguments}"));
    finish(command.args(["--where", condition]), status)
}

#[test]
fn rows_are_filtered_before_the_limit_and_counted_in_every_format() {
    let project = project();
    let (table, _) = show(&project, "rows --columns word -n 2", "n >= 70", 0);
    let lines: Vec<&str> = table.lines().collect();
    assert_eq!([lines[0], lines[2], lines[3]], ["word", "w70", "w71"]);
    assert_says(lines[4], &["30 of 100 rows matched, 2 shown"]);

    let (jsonl, count) = show(&project, "rows --columns word,n -n 1 --format jsonl", "n >= 70", 0);
    assert_eq!(jsonl, "{\"word\":\"w70\",\"n\":70}\n");
    assert_eq!(count, "30 of 100 rows matched\n");

    let (csv, count) = show(&project, "rows --columns remark,n --format csv", "n >= 98", 0);
    assert_eq!(csv, "remark,n\n,98\n'=late,99\n");
    assert_says(&count, &["note: 1 cell got a leading `'`", "\n2 of 100 rows matched\n"]);

    assert_eq!(show(&project, "rows", "n > 100", 0).0, "0 of 100 rows matched\n");
    assert_says(&show(&project, "rows", "remark is defined", 0).0, &["10 of 100 rows matched"]);
    assert_says(&project.succeed("show p.yaml rows --columns n"), &["20 of 100 rows;"]);
    assert_eq!(project.succeed("show p.yaml none --columns n"), "0 rows\n");
}

#[test]
fn the_rows_of_several_arms_keep_their_axes_and_may_be_filtered_on_them() {
    let project = project();
    let (csv, count) = show(&project, "scaled --columns n --format csv", "size == 8", 0);
    assert_eq!(csv, "by,n\n1,8\n2,4\n");
    assert_eq!(count, "2 of 200 rows matched\n");
    let (table, _) = show(&project, "scaled --columns size,by", "by == 2 and n == 99", 0);
    let words: Vec<&str> = table.split_whitespace().filter(|word| word.is_ascii()).collect();
    assert_eq!(words.join(" "), "size by 198 2 1 of 200 rows matched");
}

#[test]
fn a_mistake_in_the_selection_is_named() {
    let project = project();
    for format in ["table", "jsonl", "csv"] {
        let misspelt =
            project.fail(&format!("show p.yaml rows --format {format} --columns n,remrak"), 2);
        assert_says(&misspelt, &["no column `remrak`", "did you mean `remark`?"]);
        let (printed, misspelt) =
            show(&project, &format!("rows --format {format}"), "scroe == 1", 2);
        assert_eq!(printed, "");
        assert_says(&misspelt, &["--where", "did you mean `score`?"]);
    }
    assert_says(&show(&project, "rows", "n = 1", 2).1, &["--where needs a condition"]);
    assert_says(&show(&project, "rows", "score < 1", 1).1, &["row 51 of `rows`", "default("]);
    let (table, _) = show(&project, "rows", "score is not none and score < 1", 0);
    assert_says(&table, &["49 of 100 rows matched"]);
}

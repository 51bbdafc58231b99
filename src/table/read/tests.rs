//! Tests that the readers accept files as people save them, and say where a damaged one is wrong.

use serde_json::{Value, json};

use super::*;

fn rows_with(format: FileFormat, options: ReadOptions, bytes: impl AsRef<[u8]>) -> Result<Value> {
    let file = tempfile::NamedTempFile::new()?;
    let mut rows = vec![];
    std::fs::write(file.path(), bytes)?;
    read_rows(DataFile { path: file.path(), is_gzip: false }, format, options, &mut |row| {
        rows.push(row);
        Ok(())
    })?;
    Ok(json!(rows))
}

fn rows(format: FileFormat, bytes: impl AsRef<[u8]>) -> Value {
    rows_with(format, ReadOptions::default(), bytes).unwrap()
}

#[test]
fn json_keeps_each_value_as_it_is_however_the_file_was_saved() {
    let expected = json!([{"answer": 4, "more": {"a": 1}}, {"answer": "4b", "more": {"b": [2]}}]);
    let lines = format!("{}\n{}\n", expected[0], expected[1]);
    for text in [
        format!("\u{feff}{lines}"),
        lines.replace('\n', "\r\n\r\n"),
        lines.trim().to_owned(),
        format!("{expected:#}"),
    ] {
        assert_eq!(rows(FileFormat::Jsonl, text), expected);
    }
    let utf16: Vec<u8> =
        format!("\u{feff}{lines}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(rows(FileFormat::Jsonl, utf16), expected);
    let under_a_key = ReadOptions { field: Some("data"), ..ReadOptions::default() };
    assert_eq!(
        rows_with(
            FileFormat::Json,
            under_a_key,
            json!({"version": 1, "data": expected}).to_string()
        )
        .unwrap(),
        expected
    );
}

#[test]
fn csv_cells_stay_text_unless_the_whole_column_has_a_type() {
    let text = "word,id,n,nums\nnull,007,1,\"[1, 2]\"\nNA,8,2.5,[3]\nNone,9,,[]\n";
    let expected = json!([
        {"word": "null", "id": "007", "n": 1, "nums": [1, 2]},
        {"word": "NA", "id": "8", "n": 2.5, "nums": [3]},
        {"word": "None", "id": "9", "n": null, "nums": []},
    ]);
    assert_eq!(rows(FileFormat::Csv, text), expected);
}

#[test]
fn csv_reads_the_same_as_spreadsheets_save_it() {
    let clean = "q,a\n\"two\nlines\",1\nplain,2\n";
    for text in [
        format!("\u{feff}{}", clean.replace('\n', "\r\n")),
        clean.replace(',', ";"),
        clean.replace('\n', "\r").replace("two\r", "two\n"),
        format!("My questions\n\n{clean},\n"),
        "q , a,\n\"two\nlines\",1,\nplain,2,".to_owned(),
    ] {
        assert_eq!(
            rows(FileFormat::Csv, &text),
            json!([{"q": "two\nlines", "a": 1}, {"q": "plain", "a": 2}]),
            "{text}"
        );
    }
}

#[test]
fn a_space_after_a_separator_is_text_unless_the_header_has_them_too() {
    assert_eq!(rows(FileFormat::Csv, "q, a\nwhy, no\n"), json!([{"q": "why", "a": "no"}]));
    assert_eq!(rows(FileFormat::Csv, "q,a\nwhy, no\n"), json!([{"q": "why", "a": " no"}]));
}

#[test]
fn a_damaged_file_is_refused_with_its_line() {
    for (format, bytes, expected) in [
        (FileFormat::Jsonl, &b"{\"a\": 1}\n{\"a\": }\n"[..], "line 2"),
        (FileFormat::Jsonl, b"{\"a\": 1}\n{\"a\": \"b", "cut short"),
        (FileFormat::Jsonl, b"{\"a\": 1}\n7\n", "expected a row"),
        (FileFormat::Csv, b"a,b\n1,2\n3,4,5\n", "line 3 has 3 cells"),
        (FileFormat::Csv, b"a,b\r\n1,2\r\n\r\n3,4,5\r\n", "line 4 has 3 cells"),
        (FileFormat::Csv, b"a,b\n1,caf\xe9\n", "line 2 is not UTF-8"),
        (FileFormat::Csv, b"prompt\nHello, world\nYes, please\n", "line 2 has 2 cells"),
        (FileFormat::Csv, b"a,b\n\"open,x\nb,c\n", "line 2 opens a quote"),
        (FileFormat::Tsv, b"a\tb\n\"Hamlet\" author\tx\n", "literal_quotes"),
        (FileFormat::Csv, b"Details,,Values\na,b,c\n1,2,3\n", "column 2 has values but no name"),
        (FileFormat::Csv, b"a,a\n1,2\n", "`a` twice"),
        (FileFormat::Parquet, b"a,b\n1,2\n", "not a whole Parquet file"),
    ] {
        let error = format!("{:#}", rows_with(format, ReadOptions::default(), bytes).unwrap_err());
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn text_that_looks_like_something_else_stays_as_it_was_written() {
    assert_eq!(
        rows(FileFormat::Csv, "text\na; b\nc; d\n"),
        json!([{"text": "a; b"}, {"text": "c; d"}])
    );
    assert_eq!(
        rows(FileFormat::Csv, "answer,score\n3.10,0.50\n"),
        json!([{"answer": "3.10", "score": 0.5}])
    );
    let literal = ReadOptions { literal_quotes: true, ..ReadOptions::default() };
    assert_eq!(
        rows_with(FileFormat::Tsv, literal, "q\n\"Hamlet\" author\n").unwrap(),
        json!([{"q": "\"Hamlet\" author"}])
    );
}

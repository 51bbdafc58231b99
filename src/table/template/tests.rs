//! These tests check the filters that tunegraph adds or guards, and what compiling refuses.

use serde_json::{Value, json};

use super::Template;
use crate::table::{Row, to_row};

fn row() -> Row {
    let people = json!([{"name": "Ann", "age": null}, {"name": "Bo", "age": 3}]);
    to_row(json!({"text": "Ann 12, bo 7", "n": 4, "empty": null, "people": people, "filter": 1}))
        .unwrap()
}

#[track_caller]
fn value(source: &str) -> Value {
    Template::new(source).and_then(|template| template.evaluate(&row())).expect(source)
}

#[track_caller]
fn assert_fails(source: &str, message: &str) {
    let result = Template::new(source).and_then(|template| template.evaluate(&row()));
    let error = result.expect_err(source).to_string();
    assert!(error.contains(message), "{source}: {error}");
}

#[test]
fn the_regex_filters_give_what_pythons_re_gives() {
    let cases = [
        (r"text | regex_search('\d+')", json!("12")),
        (r"text | regex_search('x')", json!(null)),
        (r"text | regex_search('(?P<who>\w+) (\d+)', '\\2', '\g<who>')", json!(["12", "Ann"])),
        (
            r"text | regex_search('(x)?(?<=, )(B.)\b', '\1', '\2', ignorecase=true)",
            json!([null, "bo"]),
        ),
        (r"n | regex_search('\\d')", json!("4")),
        (r"text | regex_findall('\d+')", json!(["12", "7"])),
        (r"text | regex_findall('(\w+) \d')", json!(["Ann", "bo"])),
        (r"text | regex_findall('(\d+)(,)?')", json!([["12", ","], ["7", ""]])),
        (r"'a\nb' | regex_findall('^.$', multiline=true)", json!(["a", "b"])),
        (r"text | regex_replace('(\w+) (\d+)', '\2=\\1 $1')", json!("12=Ann $1, 7=bo $1")),
        (r"text | regex_replace('(?P<d>\d)', '\g<d>0\\n', count=1)", json!("Ann 10\n2, bo 7")),
        (r"text | regex_replace('[ ,]')", json!("Ann12bo7")),
        (r"'é <<1+1=2>>2' | regex_replace('<<.*?>>', '')", json!("é 2")),
    ];
    for (expression, expected) in cases {
        assert_eq!(value(&format!("{{{{ {expression} }}}}")), expected, "{expression}");
    }
    assert_fails(r"{{ text | regex_replace('a', '\2') }}", "no group `2`");
    assert_fails("{{ text | regex_search('a', 'b') }}", "`b` is not a group");
    assert_fails("{{ text | regex_search('a', ignore_case=true) }}", "ignore_case");
    assert_fails("{{ txet | regex_search('a') }}", "did you mean `text`?");
    assert_fails("{{ ('x' * 9999) | regex_replace('x', 'y' * 9999) }}", "8 MB");
    assert_fails("{{ ('x' * 9999) | regex_findall('(?=(.*))') }}", "8 MB");
}

#[test]
fn fromjson_parses_text_and_passes_other_values_on() {
    assert_eq!(value(r#"{{ ('{"a": [1, 2.5]}' | fromjson).a }}"#), json!([1, 2.5]));
    assert_eq!(value("{{ [n | fromjson, text | fromjson(none)] }}"), json!([4, null]));
    assert_fails("{{ text | fromjson }}", "is not JSON");
}

#[test]
fn a_text_filter_passes_a_null_on() {
    let filters = "trim lower upper title capitalize string safe e indent pprint replace('o','0') \
        join regex_search('N') regex_findall('N') regex_replace('N','') fromjson";
    for filter in filters.split_whitespace() {
        assert_eq!(value(&format!("{{{{ empty | {filter} }}}}")), json!(null), "{filter}");
        assert_fails(&format!("A: {{{{ empty | {filter} }}}}"), "a null would be written");
    }
    assert_eq!(value("{{ [' a', empty] | map('trim') | list }}"), json!(["a", null]));
    assert_eq!(value("{{ text | replace('n', 'm', count=1) | upper }}"), "AMN 12, BO 7");
    assert_eq!(value("{{ people | join('+', attribute='name') }}"), "Ann+Bo");
    assert_eq!(value("{{ '<' | e }} {{ '%s' | format(n) }} {{ empty | tojson }}"), "&lt; 4 null");
}

#[test]
fn a_null_never_becomes_part_of_a_text() {
    let expressions = [
        "empty ~ 'a'",
        "'a' ~ empty",
        "'a' ~ n ~ people[0].age ~ 'b'",
        "'a' ~ (n if false else empty) | trim if true else ''",
        "'a' ~ {'k': {'l': empty}}['k'].l",
        "'a' ~ people",
        "[n, empty] | join",
        "people | join(',', attribute='age')",
        "people | join(',', 'age')",
        "people | string",
        "text | replace('A', empty)",
        "text | regex_replace('A', empty)",
        "'%s' | format(empty)",
        "'{}'.format(empty)",
        "','.join([empty])",
    ];
    for expression in expressions {
        for source in [
            format!("{{{{ {expression} }}}}"),
            format!("it's {{{{- {expression} -}}}}."),
            format!("{{% set x = {expression} %}}"),
        ] {
            assert_fails(&source, "a null would be written");
        }
    }
}

#[test]
fn guarding_a_concatenation_changes_nothing_else() {
    assert_eq!(value("{{ 'a' ~ empty | default('b', true) ~ -n ~ n * 2 ~ 'c' 'd' }}"), "ab-48cd");
    assert_eq!(value("{{ 'a' ~ empty is none }}"), value("a{{ true }}"));
    assert_eq!(value("{{ '~' ~ 5e-1 ~ 1.5 }}"), "~0.51.5");
    assert_eq!(
        value("a ~ b | c {# ' ~ | d #}{% raw %}{{ e ~ f | g }}{% endraw %} {{ n ~ '}}' -}} \n"),
        "a ~ b | c {{ e ~ f | g }} 4}}"
    );
}

#[test]
fn compiling_names_an_unknown_filter_or_test() {
    let cases = [
        ("{{ x | no_such_filter }}", "there is no filter `no_such_filter`"),
        ("A {% if false %}{{ x | from_json }}{% endif %}", "did you mean `fromjson`?"),
        ("{%- filter uper %}a{% endfilter %}", "did you mean `upper`?"),
        ("{{ x | map('trm') }}", "there is no filter `trm`"),
        ("{{ x is not nul }}", "there is no test `nul`"),
        ("{{ x | selectattr('a', 'equals', 1) }}", "there is no test `equals`"),
        ("{{ x | regex_search('(') }}", "`(` is not a valid regular expression"),
    ];
    for (source, message) in cases {
        let error = Template::new(source).err().expect(source).to_string();
        assert!(error.contains(message), "{source}: {error}");
    }
    assert_eq!(value("this is fine | {{ filter if n is not odd else '| x' }}"), "this is fine | 1");
    assert_eq!(value("{{ people | selectattr('age') | map(attribute='name') | first }}"), "Bo");
}

#[test]
fn a_finite_value_may_be_null_but_not_nan_or_infinity() {
    let finite = |source: &str| Template::expression(source).unwrap().finite_value(&row());
    assert_eq!(finite("[n / 8, empty, true, 'nan']").unwrap(), json!([0.5, null, true, "nan"]));
    for source in ["'nan' | float", "1e308 * 10", "[-1e308 * 10]", "n / 0"] {
        assert!(finite(source).is_err(), "{source}");
    }
}

"""What `from_data` makes of a column's name and looks, and when it has doubts."""

import numpy as np
import pandas as pd
import pytest

from kprep import FeatureSpace

IDS = (
    "user_id userId UserID userid user_ids id_user ID branchCode BRANCH_CODE barcode ZipCode "
    "storeKey account_number InvoiceNo customer_id_x movieid2 HTTPCode größeId"
)
MEASURES = "paid humid valid grid number_of_rooms id_count no income monkey num_rooms keyword_hits"


def test_whole_numbers_are_categories_if_named_like_ids():
    names = [*IDS.split(), *MEASURES.split()]
    space = FeatureSpace.from_data(dict.fromkeys(names, np.arange(200) % 100), verbose=0)
    summary = space.summary()
    assert [name for name in names if summary[name]["encoding"] == "category"] == IDS.split()


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("receipt", [f"R{i}" for i in range(3000)], "nearly every row"),
        ("PassengerId", range(150), "nearly every row"),
        ("day", [f"{d}.3.2024" for d in range(1, 29)] * 9, "dates as text"),
        ("at", pd.date_range("2024", periods=2000, freq="h").astype(str), "dates as text"),
        ("price", [f"{k % 300}.5" for k in range(900)] + ["#DIV/0!"], "also '#DIV/0!'"),
        ("mass", ["kg", "3", "4", "4", None], "also 'kg'"),
        ("age", [str(k % 50) for k in range(200)] + ["?"] * 20, r"also '\?'"),
        ("share", ["0,5", "1,25", "0,5"], "numbers as text"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*of them collide")
def test_doubtful_columns_are_pointed_out(name, values, message):
    with pytest.warns(UserWarning, match=f"'{name}'.*{message}"):
        FeatureSpace.from_data(pd.DataFrame({name: values}), verbose=0)


def test_real_categories_raise_no_doubt():
    table = {
        "post": [f"{k % 50:05}" for k in range(199)] + ["none"],
        "children": ["0", "1", "2", "3+"] * 50,
        "grade": pd.Categorical(["1.5", "2.5"] * 100),
        "shop": [f"S{k % 100}" for k in range(200)],
        "tags": [[f"t{k}"] for k in range(200)],
    }
    summary = FeatureSpace.from_data(table, verbose=0).summary()
    assert {summary[name]["encoding"] for name in table} == {"category", "category list"}

"""Four papers' claims, put to the test with cl-interp's public API.

Each study is a module whose `STUDY` is a `case_studies.study.CaseStudy`.
"""
